// `--device cuda`: a collective on device buffers, and three other ways to do it beside it.
#pragma once

#include "bench/backends/ferrule/ferrule_backend.h"

namespace ferrule::bench {

/// As `run_cases`.
void run_cases_on_device(Communicator& communicator, const Options& options);

}  // namespace ferrule::bench
