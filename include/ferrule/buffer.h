// The two ways to hand memory to an operation: move a Buffer into it, or lend it a borrow.
#pragma once

#include <ferrule/result.h>
#include <ferrule/types.h>

#include <cstddef>
#include <iterator>
#include <utility>

namespace ferrule {

namespace detail {
Result<void*> allocate_buffer(std::size_t count, std::size_t element_bytes);
Result<void*> allocate_shared_buffer(std::size_t count, std::size_t element_bytes);
void free_buffer(void* data, std::size_t bytes) noexcept;
}  // namespace detail

/// Owns `size()` elements, aligned to 64 bytes and on huge pages when large. If it is destroyed
/// while an operation borrows it, the memory is freed when that operation has been waited for.
template <Element T>
class Buffer {
 public:
  /// The elements start with unspecified values.
  static Result<Buffer> allocate(std::size_t count) {
    auto data = detail::allocate_buffer(count, sizeof(T));
    if (!data) return data.error();
    return Buffer(static_cast<T*>(*data), count);
  }

  /// Memory that the peers of this host map, and read without any copy. It holds a descriptor, and
  /// a forked child shares it with its parent.
  static Result<Buffer> allocate_shared(std::size_t count) {
    auto data = detail::allocate_shared_buffer(count, sizeof(T));
    if (!data) return data.error();
    return Buffer(static_cast<T*>(*data), count);
  }

  Buffer(Buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer taken(std::move(other));
    std::swap(data_, taken.data_);
    std::swap(size_, taken.size_);
    return *this;
  }
  ~Buffer() { detail::free_buffer(data_, size_ * sizeof(T)); }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] T* data() { return data_; }
  [[nodiscard]] const T* data() const { return data_; }
  [[nodiscard]] T* begin() { return data_; }
  [[nodiscard]] const T* begin() const { return data_; }
  [[nodiscard]] T* end() { return data_ + size_; }
  [[nodiscard]] const T* end() const { return data_ + size_; }
  T& operator[](std::size_t index) { return data_[index]; }
  const T& operator[](std::size_t index) const { return data_[index]; }

 private:
  Buffer(T* data, std::size_t size) : data_(data), size_(size) {}

  T* data_;
  std::size_t size_;
};

enum class MemoryKind : std::uint8_t {
  host,
  device,  ///< Of a CUDA device, or managed. See <ferrule/device.h>.
};

/// Memory that an operation reads. The lender keeps it alive and unchanged from the call until
/// the operation has been waited for or dropped. Several operations may read the same bytes.
struct Borrow {
  const void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
  MemoryKind memory = MemoryKind::host;
};

/// Memory that an operation writes. Nothing else may touch it over the same period, and a call
/// that borrows any of the same bytes is refused. `CallOptions::stream_ordered` is the exception.
struct BorrowMut {
  void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
  MemoryKind memory = MemoryKind::host;
};

template <Element T>
Borrow borrow(const T* data, std::size_t count) {
  return {data, count, data_type_of<T>()};
}

template <Element T>
BorrowMut borrow_mut(T* data, std::size_t count) {
  return {data, count, data_type_of<T>()};
}

/// Lends a contiguous container. A temporary would die before the operation, so it is not taken.
template <class Container>
auto borrow(Container& values) -> decltype(borrow(std::data(values), std::size(values))) {
  return borrow(std::data(values), std::size(values));
}

template <class Container>
void borrow(const Container&&) = delete;

template <class Container>
auto borrow_mut(Container& values) -> decltype(borrow_mut(std::data(values), std::size(values))) {
  return borrow_mut(std::data(values), std::size(values));
}

}  // namespace ferrule
