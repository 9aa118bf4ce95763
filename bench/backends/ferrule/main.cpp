// ferrule-bench
#include "bench/backends/ferrule/device.h"
#include "bench/backends/ferrule/ferrule_backend.h"
#include "bench/backends/ferrule/recovery.h"
#include "bench/backends/ferrule/sync.h"
#include "bench/harness/measure.h"

int main(int argc, char** argv) {
  using namespace ferrule::bench;
  return run_program(Program::ferrule, argc, argv, [](const Options& options) {
    const auto run_peer = [&](ferrule::Communicator& communicator) {
      if (options.on_device) {
        run_cases_on_device(communicator, options);
      } else {
        FerruleBackend backend(communicator, options);
        run_cases(backend, options);
      }
      if (!options.trace_path.empty() && communicator.rank() == 0) {
        ferrule::write_trace(communicator.flows(), options.trace_path).value();
      }
    };
    if (options.recovery) {
      run_recovery(options);
    } else if (options.sync) {
      run_sync(options);
    } else {
      run_peers(options, run_peer);
    }
  });
}
