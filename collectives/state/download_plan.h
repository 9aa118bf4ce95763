// Who downloads from whom in one round of a sync.
//
// A donor serves one receiver in a round, and whoever finishes is a donor in the next, so the
// donors double. A receiver takes only its nearest donors, and waits if those are busy. Of a site
// that has no donor, one peer fetches the state from outside, and the others wait to get it there.
#pragma once

#include <span>
#include <vector>

#include "collectives/state/election.h"

namespace ferrule {

/// Empty only if every member is current.
std::vector<Download> plan_downloads(std::span<const Claim> claims, const Claim& winner,
                                     const SyncNetwork& network);

}  // namespace ferrule
