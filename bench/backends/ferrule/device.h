// `--device cuda`: a collective on device buffers, and two baselines beside it.
#pragma once

#include "bench/backends/ferrule/ferrule_backend.h"

namespace ferrule::bench {

/// As `run_cases`. Rank `r` takes device `r`, modulo their number.
void run_cases_on_device(Communicator& communicator, const Options& options);

}  // namespace ferrule::bench
