// The benchmark's buffers on a CUDA device, for any way of running a call on them.
#pragma once

#include <functional>
#include <memory>

#include "bench/backends/ferrule/ferrule_backend.h"
#include "cuda/driver.h"

namespace ferrule::bench {

/// Rank `r` takes device `r`, modulo their number. It becomes the thread's current device.
class Device {
 public:
  explicit Device(int rank);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  void synchronize() const;
  /// Both return when the copy has ended.
  void upload(std::byte* target, const std::byte* source, std::size_t bytes) const;
  void download(std::byte* target, const std::byte* source, std::size_t bytes) const;
  /// A line for the report, with the device's name and the number of devices.
  void print() const;

  const cuda::Driver& driver;
  int count = 0;
  int ordinal = 0;
  CudaStream stream = nullptr;
};

/// Ferrule's calls on host memory line the ranks up and gather their figures.
class DeviceBackend : public Backend {
 public:
  /// Returns when the result is on the device. It is given the call with its memory there, and the
  /// same call with pinned memory.
  using Way = std::function<void(const Call& on_device, const Call& on_host)>;

  DeviceBackend(FerruleBackend& host, const Device& device, Way way)
      : Backend(host.rank, host.peers), host_(host), device_(device), way_(std::move(way)) {}

  [[nodiscard]] bool supports(const Case&, bool) const override { return true; }
  Operation prepare(const Call& call) override;
  void barrier() override { host_.barrier(); }
  void maximum(std::span<double> values) override { host_.maximum(values); }
  std::optional<History> history() override { return host_.history(); }

 private:
  FerruleBackend& host_;
  const Device& device_;
  Way way_;
};

}  // namespace ferrule::bench
