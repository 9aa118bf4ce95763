// CUDA memory as a buffer or a borrow. It needs no CUDA header. See docs/cuda.md.
#pragma once

#include <ferrule/buffer.h>

#include <cstddef>
#include <utility>

namespace ferrule {

namespace detail {
Result<void*> allocate_device_buffer(std::size_t count, std::size_t element_bytes, int device);
void free_device_buffer(void* data, std::size_t bytes) noexcept;
}  // namespace detail

/// Owns `size()` elements on a CUDA device. If it is destroyed while an operation borrows it, the
/// memory is freed when that operation has been waited for.
template <Element T>
class DeviceBuffer {
 public:
  /// The elements start with unspecified values. The thread's current device stays as it is.
  static Result<DeviceBuffer> allocate(std::size_t count, int device = 0) {
    auto data = detail::allocate_device_buffer(count, sizeof(T), device);
    if (!data) return data.error();
    return DeviceBuffer(static_cast<T*>(*data), count);
  }

  DeviceBuffer(DeviceBuffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  DeviceBuffer& operator=(DeviceBuffer&& other) noexcept {
    DeviceBuffer taken(std::move(other));
    std::swap(data_, taken.data_);
    std::swap(size_, taken.size_);
    return *this;
  }
  ~DeviceBuffer() { detail::free_device_buffer(data_, size_ * sizeof(T)); }

  [[nodiscard]] std::size_t size() const { return size_; }
  /// For kernels and CUDA calls. It is not named `data`, so that it never passes for a container.
  [[nodiscard]] T* device_data() { return data_; }
  [[nodiscard]] const T* device_data() const { return data_; }

 private:
  DeviceBuffer(T* data, std::size_t size) : data_(data), size_(size) {}

  T* data_;
  std::size_t size_;
};

/// While one exists, this thread's stream-ordered calls run side by side, on whatever streams and
/// communicators. Without it each call waits for the one before it on its stream, so a send would
/// hold up the receive that its peer waits for. Batches nest, and the outermost one counts.
///
/// The calls of a batch all read their inputs before any writes its output. They hold their streams
/// from the end of the batch, or from when this thread waits for one of them or uses device memory
/// in a call that is not stream-ordered.
class StreamBatch {
 public:
  StreamBatch() noexcept;
  StreamBatch(const StreamBatch&) = delete;
  StreamBatch& operator=(const StreamBatch&) = delete;
  /// On the thread that made it.
  ~StreamBatch();
};

template <Element T>
Borrow borrow_device(const T* data, std::size_t count) {
  return {data, count, data_type_of<T>(), MemoryKind::device};
}

template <Element T>
BorrowMut borrow_device_mut(T* data, std::size_t count) {
  return {data, count, data_type_of<T>(), MemoryKind::device};
}

template <Element T>
Borrow borrow(const DeviceBuffer<T>& buffer) {
  return borrow_device(buffer.device_data(), buffer.size());
}

template <Element T>
BorrowMut borrow_mut(DeviceBuffer<T>& buffer) {
  return borrow_device_mut(buffer.device_data(), buffer.size());
}

}  // namespace ferrule
