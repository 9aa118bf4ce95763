// From the reports of an epoch to the fate of its calls. A pure function.
#pragma once

#include <span>
#include <vector>

#include "master/control/messages.h"

namespace ferrule {

struct Reporter {
  int rank;
  const EpochReport* report;
};

struct Settlement {
  std::uint64_t first_call = 0;
  std::vector<KeptResult> results;  ///< Of the committed calls that some reporter lacks.
  std::vector<FailedCall> failed_calls;
  /// Ranks that sat idle while a call of the others timed out, and that call.
  std::vector<std::pair<int, std::uint64_t>> laggards;
};

/// A call commits if all before it do, and either every reporter holds its result or one has kept
/// a copy for the rest. Needs at least one reporter.
Settlement settle(const Epoch& epoch, std::span<const Reporter> reporters);

}  // namespace ferrule
