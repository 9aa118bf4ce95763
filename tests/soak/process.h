// The supervisor's children. It never starts a thread, so it can fork at any time.
#pragma once

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "bench/harness/posix.h"

namespace ferrule::soak {

/// A child that outlives neither this object nor its parent.
class Process {
 public:
  template <class Body>
  explicit Process(const Body& body) {
    const pid_t parent = ::getpid();
    std::fflush(nullptr);
    pid_ = bench::checked(::fork(), "fork");
    if (pid_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(EXIT_FAILURE);
    try {
      body();
    } catch (const std::exception& error) {
      fmt::print(stderr, "ferrule-soak[{}]: {}\n", ::getpid(), error.what());
      ::_exit(EXIT_FAILURE);
    }
    // Not _exit, which would skip the sanitizers' verdict.
    std::exit(EXIT_SUCCESS);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    signal(SIGKILL);
    if (!status_) ::waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] pid_t pid() const { return pid_; }

  /// Once the child has been reaped its pid may be another's, so nothing is sent.
  void signal(int number) const {
    if (!status_) ::kill(pid_, number);
  }

  /// As from `waitpid`, once it has ended.
  std::optional<int> status() {
    if (int status = 0; !status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
    return status_;
  }

 private:
  pid_t pid_;
  std::optional<int> status_;
};

/// A free loopback port that stays ours while no master listens on it. A socket that is bound and
/// does not listen keeps the kernel from giving the port away, and lets the master bind it too.
class ReservedPort {
 public:
  ReservedPort()
      : socket_(bench::checked(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")) {
    const int on = 1;
    ::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof(address);
    bench::checked(::bind(socket_, reinterpret_cast<sockaddr*>(&address), length), "bind");
    ::getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &length);
    port_ = ntohs(address.sin_port);
  }
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort() { ::close(socket_); }

  [[nodiscard]] std::uint16_t number() const { return port_; }

 private:
  int socket_;
  std::uint16_t port_;
};

}  // namespace ferrule::soak
