#include "bench/backends/ferrule/device.h"

#include <fmt/format.h>

#include "bench/backends/ferrule/device_backend.h"
#include "bench/harness/measure.h"

namespace ferrule::bench {

void run_cases_on_device(Communicator& communicator, const Options& options) {
  const Device device(communicator.rank());
  FerruleBackend host(communicator, options);
  DeviceBackend staged(host, device, [&](const Call& on_device, const Call&) {
    host.run(on_device, {MemoryKind::device, device.stream}).value();
  });
  DeviceBackend ordered(host, device, [&](const Call& on_device, const Call&) {
    host.run(on_device, {MemoryKind::device, device.stream, true}).value();
  });
  DeviceBackend copy_all(host, device, [&](const Call& on_device, const Call& on_host) {
    device.download(on_host.input, on_device.input, on_host.input_bytes());
    host.run(on_host).value();
    device.upload(on_device.output, on_host.output, on_host.output_bytes());
  });
  run_cases(staged, options, {{"ordered", &ordered}, {"copy_all", &copy_all}, {"host", &host}});
  if (communicator.rank() == 0) {
    fmt::print("# Pinned by Ferrule    : {} MiB\n", communicator.statistics().pinned_bytes >> 20);
    device.print();
  }
}

}  // namespace ferrule::bench
