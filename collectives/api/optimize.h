// `optimize_ring`, on the caller's thread: collective calls that keep the members in step while
// each probes its links and the master solves.
#pragma once

#include "collectives/api/caller.h"

namespace ferrule {

Result<RingReport> optimize_ring(detail::Caller& caller, Duration max_age);

}  // namespace ferrule
