#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace ferrule {

/// An allocator with which each thread keeps the last block of `T` that it freed, and uses it again
/// for the same size. A program that makes one call after another then allocates nothing for them.
template <class T>
struct Recycling {
  using value_type = T;

  Recycling() = default;
  template <class Other>
  explicit(false) Recycling(const Recycling<Other>&) {}

  T* allocate(std::size_t count) {
    Spare& kept = spare();
    if (kept.block != nullptr && kept.count == count) return std::exchange(kept.block, nullptr);
    // Here, since arranging the destructor needs memory, which `deallocate` may not ask for.
    static thread_local const Janitor janitor;
    return static_cast<T*>(::operator new(count * sizeof(T)));
  }

  void deallocate(T* block, std::size_t count) noexcept {
    Spare& kept = spare();
    if (kept.has_janitor) {
      kept.count = count;
      block = std::exchange(kept.block, block);
    }
    ::operator delete(block);
  }

  bool operator==(const Recycling&) const = default;

 private:
  struct Spare {
    T* block = nullptr;
    std::size_t count = 0;
    bool has_janitor = false;
  };

  /// Frees the spare block when its thread ends.
  struct Janitor {
    Janitor() { spare().has_janitor = true; }
    ~Janitor() { ::operator delete(std::exchange(spare(), {}).block); }
  };

  static Spare& spare() {
    static thread_local Spare kept;
    return kept;
  }
};

}  // namespace ferrule
