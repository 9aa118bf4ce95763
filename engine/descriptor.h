#pragma once

#include <utility>

namespace ferrule {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  /// For a socket, which a forked child must not keep open: a data loader's worker would hide its
  /// parent's death from the other peers, and hold its port.
  static Descriptor closed_on_fork(int number);

  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor taken(std::move(other));
    std::swap(number_, taken.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  /// Leaves the closing to the caller.
  int release();
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

}  // namespace ferrule
