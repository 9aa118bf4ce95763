// Every socket here is non-blocking and closed on fork and exec.
#pragma once

#include <ferrule/result.h>

#include <functional>
#include <utility>

#include "engine/address.h"

namespace ferrule {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  /// For a socket. A child that kept it would hide its parent's death, and hold its port.
  static Descriptor closed_on_fork(const std::function<int()>& open);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor taken(std::move(other));
    std::swap(number_, taken.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// Listens on `address`, or on one of the `spare_ports` after it if that is taken.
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
