#pragma once

#include <ferrule/result.h>

#include <cstddef>
#include <span>
#include <utility>

namespace ferrule {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t huge_page_bytes = 2 * mib;

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// Maps fresh memory, or shares that file, at a multiple of `huge_page_bytes`: the kernel uses huge
/// pages only there. Null if that fails. `protection` is that of mmap(2).
std::byte* map_aligned(std::size_t bytes, int protection, int file = -1);
void unmap_aligned(std::span<std::byte> bytes);

/// Owns uninitialised bytes, aligned to 64: from Ferrule's own mimalloc heaps, or on huge pages
/// from `huge_page_bytes` up. Any thread may free them.
class Memory {
 public:
  static Result<Memory> allocate(std::size_t bytes);
  /// Takes back what `release` gave out.
  static Memory adopt(void* data, std::size_t bytes) {
    return {static_cast<std::byte*>(data), bytes};
  }

  Memory() = default;
  Memory(Memory&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Memory& operator=(Memory&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Memory();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_, size_}; }
  [[nodiscard]] void* release() && { return std::exchange(data_, nullptr); }

 private:
  Memory(std::byte* data, std::size_t size) : data_(data), size_(size) {}

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace ferrule
