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
  /// Asks the member at `address` to pass the connection on. It answers with a header once it has.
  std::optional<FrameHeader> relay_request{};
};

class Dialer {
 public:
  /// Called once, and never from the constructor. It may destroy the dialer. The error is `system`
  /// if this process has no descriptor to spare.
  using Callback = std::function<void(Result<Connection>)>;

  Dialer(Reactor& reactor, const Route& route, SecretPtr secret, Callback callback);

 private:
  enum class Stage : std::uint8_t { connecting, shaking_hands, awaiting_relay };

  /// The event to wait for, or 0 once the connection is ready.
  Result<unsigned> advance();
  void on_ready();
  void finish(Result<void> outcome);

  std::optional<FrameHeader> relay_request_;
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
