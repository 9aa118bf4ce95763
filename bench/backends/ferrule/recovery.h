// The time from the loss of a peer, in the middle of an all-reduce, to the survivors' result.
#pragma once

#include "bench/harness/options.h"

namespace ferrule::bench {

/// Runs the trials, each in a group of its own, and reports. Throws if any element was wrong.
void run_recovery(const Options& options);

}  // namespace ferrule::bench
