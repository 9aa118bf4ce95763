#pragma once

#include "bench/harness/options.h"

namespace ferrule::bench {

/// `ferrule-bench sync`: times a sync with nothing, one bit and everything to move, in turns with
/// one pass of XXH3 and with a plain socket that carries the same bytes one way.
void run_sync(const Options& options);

}  // namespace ferrule::bench
