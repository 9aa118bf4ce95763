#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace ferrule {

struct Gauge;

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  /// For a socket. A child that kept it would hide its parent's death, and hold its port.
  static Descriptor closed_on_fork(const std::function<int()>& open);
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)),
        least_round_trip_us_(other.least_round_trip_us_) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor taken(std::move(other));
    std::swap(number_, taken.number_);
    least_round_trip_us_ = taken.least_round_trip_us_;
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  friend Gauge read_gauge(const Descriptor& tcp_socket);

  int number_;
  /// The least that `read_gauge` has seen, for a kernel that does not keep it with the socket.
  mutable std::uint32_t least_round_trip_us_ = 0;
};

}  // namespace ferrule
