// A socket whose bytes go in the clear, or through TLS. Nothing here blocks or raises SIGPIPE.
#pragma once

#include <sys/types.h>

#include <memory>
#include <span>

#include "engine/net/secret.h"
#include "engine/net/socket.h"

namespace ferrule {

class Connection {
 public:
  enum class Role : std::uint8_t { dials, accepts };

  explicit Connection(Descriptor socket = Descriptor()) : socket_(std::move(socket)) {}

  /// Without a secret it stays in the clear.
  Result<void> secure(const SecretPtr& secret, Role role);
  /// The event to wait for before the next try, or 0 once bytes may flow.
  Result<unsigned> shake_hands();
  /// The other end has shown the secret, though so far that may be a replay.
  [[nodiscard]] bool vouched() const;
  /// Both ends must do this at the same byte, and before `read_ahead`.
  void go_clear() { tls_.reset(); }
  /// From here on the socket may be read beyond what is asked for: see `has_unread`.
  void read_ahead();

  // These return the bytes moved, or minus errno. A record that was tampered with is EBADMSG.

  ssize_t read(std::span<std::byte> bytes);
  /// The next call must begin with the bytes that this one left.
  ssize_t write(std::span<const std::byte> first, std::span<const std::byte> second = {},
                int flags = 0);

  /// Whether `read` may have more to give, although the socket is not readable.
  [[nodiscard]] bool has_unread() const;
  [[nodiscard]] bool encrypted() const { return tls_ != nullptr; }
  [[nodiscard]] const Descriptor& socket() const { return socket_; }
  /// Gives up the socket, and TLS with it.
  Descriptor release();
  explicit operator bool() const { return static_cast<bool>(socket_); }

 private:
  struct Tls;
  struct FreeTls {
    void operator()(Tls* tls) const;
  };

  Descriptor socket_;
  std::unique_ptr<Tls, FreeTls> tls_;
};

}  // namespace ferrule
