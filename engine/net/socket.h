// Every socket here is non-blocking and closed on fork and exec.
#pragma once

#include <ferrule/result.h>

#include <functional>
#include <utility>

#include "engine/net/address.h"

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

/// `address`, but `0.0.0.0` in place of `[::]` if the kernel has no IPv6.
Address listenable(const Address& address);

/// Listens on `address`, or on one of the `spare_ports` after it if that is taken. `[::]` serves
/// whichever of IPv4 and IPv6 the host has.
Result<Descriptor> listen_on(const Address& address, int spare_ports = 0);

/// Returns before a TCP connection stands: a failure shows on the first read or write.
Result<Descriptor> connect_to(const Address& address);

/// Of a socket from `connect_to`: whether its connection stands yet, or why it never will.
Result<bool> is_connected(const Descriptor& socket);

/// Whether the process at the other end of a Unix socket runs as our user.
bool is_same_user(const Descriptor& socket);

Address local_address(const Descriptor& socket);

/// Turns on an option of level `IPPROTO_TCP`.
void enable_tcp_option(const Descriptor& socket, int option);

/// Resets a TCP connection now and drops what it has queued, also if a forked child or an io_uring
/// request still holds the socket.
void reset_connection(const Descriptor& socket);

}  // namespace ferrule
