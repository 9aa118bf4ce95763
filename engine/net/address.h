// Addresses as people type them, and as sockets take them.
#pragma once

#include <ferrule/result.h>
#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule {

/// A host name or IP address with a port, not yet resolved.
struct Endpoint {
  std::string host;
  std::uint16_t port = 0;

  /// Takes `host`, `host:port`, `ipv6`, `[ipv6]` and `[ipv6]:port`.
  static Result<Endpoint> parse(std::string_view text, std::uint16_t default_port);
  /// For where to listen. It also takes a bare `port`, which is on loopback.
  static Result<Endpoint> parse_listening(std::string_view text, std::uint16_t default_port);
  [[nodiscard]] std::string text() const;
};

class Address {
 public:
  Address() = default;
  /// An IPv4 address in IPv6's form, `::ffff:a.b.c.d`, becomes the IPv4 address that it stands for.
  Address(const sockaddr* address, socklen_t length);

  /// From `ip:port`. It never asks a name server, so a reactor may call it.
  static Result<Address> numeric(std::string_view text, std::uint16_t default_port = 0);
  /// May block for as long as the system's resolver does. The list is never empty.
  static Result<std::vector<Address>> resolve(const Endpoint& endpoint);
  /// An address of that interface, of `family` if it has one.
  static Result<Address> of_interface(const std::string& name, int family);
  /// Those of all interfaces, or of the one with that name. Link-local ones are left out.
  static Result<std::vector<Address>> of_this_host(std::string_view interface = {});
  /// `0.0.0.0` for `AF_INET` and `[::]` for `AF_INET6`, with port 0.
  static Address wildcard(int family);
  /// `127.0.0.1` or `[::1]`, likewise.
  static Address loopback(int family);
  /// A Unix socket in the abstract namespace, which leaves no file behind.
  static Address abstract(std::string_view name);

  [[nodiscard]] const sockaddr* data() const {
    return reinterpret_cast<const sockaddr*>(&storage_);
  }
  [[nodiscard]] socklen_t length() const { return length_; }
  [[nodiscard]] int family() const { return storage_.ss_family; }
  [[nodiscard]] std::uint16_t port() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_wildcard() const;
  [[nodiscard]] Address with_port(std::uint16_t port) const;
  [[nodiscard]] std::string text() const;

 private:
  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

}  // namespace ferrule
