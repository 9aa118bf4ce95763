// Opens one TCP connection, with its TLS handshake if the run has a secret.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "engine/loop/events.h"
#include "engine/net/connection.h"
#include "engine/net/frame.h"

namespace ferrule {

struct Route {
  std::string address;  ///< `ip:port`.
  /// Asks the relay at `address` to pass the connection on. It answers with a header once it has,
  /// and then the handshake with the other peer begins.
  std::optional<FrameHeader> relay_request{};
  /// The other peer has sent us to the relay, so the handshake with it is an acceptor's to make.
  bool is_summoned = false;
};

class Dialer {
 public:
  /// Called once, and never from the constructor. It may destroy the dialer. The error is `system`
  /// if this process has no descriptor to spare.
  using Callback = std::function<void(Result<Connection>)>;

  Dialer(Reactor& reactor, const Route& route, SecretPtr secret, Callback callback);

  /// Whether the other host has answered, even if its process has not.
  [[nodiscard]] bool has_connected() const { return stage_ != Stage::connecting; }

 private:
  enum class Stage : std::uint8_t { connecting, shaking_hands, awaiting_relay };

  /// The event to wait for, or 0 once the connection is ready.
  Result<unsigned> advance();
  void on_ready();
  void finish(Result<void> outcome);

  std::optional<FrameHeader> relay_request_;
  bool is_summoned_;
  SecretPtr secret_;
  Callback callback_;
  Stage stage_ = Stage::connecting;
  FrameHeader answer_;
  std::size_t answered_bytes_ = 0;
  Connection connection_;
  std::optional<Watch> watch_;
  Error refusal_;
  Deferred refuse_;
};

}  // namespace ferrule
