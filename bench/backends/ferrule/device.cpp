#include "bench/backends/ferrule/device.h"

#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "bench/harness/measure.h"

namespace ferrule::bench {
namespace {

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(fmt::format("CUDA: {}", cudaGetErrorString(status)));
}

/// A range of the benchmark's memory, and its twin on the device. The range is pinned, as a user
/// who copies everything would have it.
class Twin {
 public:
  Twin(std::byte* host, std::size_t bytes, int device)
      : host_(host), buffer_(DeviceBuffer<std::uint8_t>::allocate(bytes, device).value()) {
    if (bytes > 0) check_cuda(cudaHostRegister(host, bytes, cudaHostRegisterDefault));
  }
  Twin(const Twin&) = delete;
  Twin& operator=(const Twin&) = delete;
  ~Twin() {
    if (buffer_.size() > 0) cudaHostUnregister(host_);
  }

  std::byte* on_device(const std::byte* host) {
    return reinterpret_cast<std::byte*>(buffer_.device_data()) + (host - host_);
  }
  void upload(const std::byte* host, std::size_t bytes) {
    check_cuda(cudaMemcpy(on_device(host), host, bytes, cudaMemcpyHostToDevice));
  }
  void download(std::byte* host, std::size_t bytes) {
    check_cuda(cudaMemcpy(host, on_device(host), bytes, cudaMemcpyDeviceToHost));
  }

 private:
  std::byte* host_;
  DeviceBuffer<std::uint8_t> buffer_;
};

class DeviceBackend final : public Backend {
 public:
  enum class Way : bool { staged, copy_all };

  DeviceBackend(FerruleBackend& host, int device, Way way)
      : Backend(host.rank, host.peers), host_(host), device_(device), way_(way) {}

  [[nodiscard]] bool supports(const Case&, bool) const override { return true; }
  void barrier() override { host_.barrier(); }
  void maximum(std::span<double> values) override { host_.maximum(values); }
  std::optional<History> history() override { return host_.history(); }

  Operation prepare(const Call& call) override {
    const std::size_t input_bytes = call.input_count() * size_of(call.type);
    const std::size_t output_bytes = call.output_count() * size_of(call.type);
    const auto output = call.in_place ? std::make_shared<Twin>(std::min(call.input, call.output),
                                                               call.bytes(), device_)
                                      : std::make_shared<Twin>(call.output, output_bytes, device_);
    const auto input =
        call.in_place ? output : std::make_shared<Twin>(call.input, input_bytes, device_);
    Call on_device = call;
    on_device.input = input->on_device(call.input);
    on_device.output = output->on_device(call.output);
    const auto run = [=, this] {
      if (way_ == Way::staged) return void(host_.run(on_device, MemoryKind::device).value());
      input->download(call.input, input_bytes);
      host_.run(call).value();
      output->upload(call.output, output_bytes);
    };
    const auto put = [=] {
      output->upload(call.output, output_bytes);
      input->upload(call.input, input_bytes);
    };
    const auto fetch = [=] {
      input->download(call.input, input_bytes);
      output->download(call.output, output_bytes);
    };
    return {run, call.output, put, fetch};
  }

 private:
  FerruleBackend& host_;
  int device_;
  Way way_;
};

}  // namespace

void run_cases_on_device(Communicator& communicator, const Options& options) {
  int devices = 0;
  check_cuda(cudaGetDeviceCount(&devices));
  const int device = communicator.rank() % devices;
  check_cuda(cudaSetDevice(device));
  FerruleBackend host(communicator, options);
  DeviceBackend staged(host, device, DeviceBackend::Way::staged);
  DeviceBackend copy_all(host, device, DeviceBackend::Way::copy_all);
  run_cases(staged, options, {{"copy_all", &copy_all}, {"host", &host}});
  if (communicator.rank() == 0) {
    fmt::print("# Pinned by Ferrule    : {} MiB\n", communicator.statistics().pinned_bytes >> 20);
    std::fflush(stdout);
  }
}

}  // namespace ferrule::bench
