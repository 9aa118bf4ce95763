// Copies of a trial's buffers on a device, for a call that is ordered on a stream of its own.
#pragma once

#include <ferrule/device.h>

#include <vector>

#include "cuda/runtime.h"

namespace ferrule::soak {

class DeviceTwins {
 public:
  DeviceTwins() : stream_(cuda::make_stream(cuda::primary_context(0).value()).value()) {}

  [[nodiscard]] CudaStream stream() const { return stream_.get(); }

  /// Copies the values to the device.
  template <class T>
  void add(std::vector<T>& values) {
    const auto host = std::as_writable_bytes(std::span(values));
    if (host.empty()) return;
    twins_.push_back({host, DeviceBuffer<std::byte>::allocate(host.size()).value()});
    copy(
        {cuda::Direction::to_device, twins_.back().device.device_data(), host.data(), host.size()});
  }

  /// The same part of the twin, or the borrow itself if it lies in none.
  template <class Lent>
  Lent lend(Lent borrow) {
    const auto address = reinterpret_cast<std::uintptr_t>(borrow.data);
    for (auto& [host, device] : twins_) {
      const std::size_t offset = address - reinterpret_cast<std::uintptr_t>(host.data());
      if (offset >= host.size()) continue;
      return {device.device_data() + offset, borrow.count, borrow.type, MemoryKind::device};
    }
    return borrow;
  }

  /// Copies the values back behind the call, as a program does that has not waited for it.
  void fetch() {
    for (auto& [host, device] : twins_) {
      copy({cuda::Direction::to_host, host.data(), device.device_data(), host.size()});
    }
    cuda::synchronize(cuda::queue_of(stream_)).value();
  }

 private:
  struct Twin {
    std::span<std::byte> host;
    DeviceBuffer<std::byte> device;
  };

  void copy(const cuda::Copy& copy) { cuda::enqueue_copy(cuda::queue_of(stream_), copy).value(); }

  cuda::Stream stream_;
  std::vector<Twin> twins_;
};

}  // namespace ferrule::soak
