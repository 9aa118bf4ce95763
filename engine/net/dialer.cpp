#include "engine/net/dialer.h"

#include <netinet/tcp.h>
#include <poll.h>

#include <cerrno>

#include "engine/base/diagnostics.h"

namespace ferrule {

Dialer::Dialer(Reactor& reactor, const Route& route, SecretPtr secret, Callback callback)
    : relay_request_(route.relay_request),
      is_summoned_(route.is_summoned),
      secret_(std::move(secret)),
      callback_(std::move(callback)),
      refuse_(reactor, [this] { finish(refusal_); }) {
  const auto address = Address::numeric(route.address);
  auto socket = address ? connect_to(*address) : address.error();
  if (!socket) {
    const bool starved = address && (errno == EMFILE || errno == ENFILE);
    refusal_ = {starved ? ErrorCode::system : ErrorCode::unreachable, socket.error().message};
    refuse_.schedule();
    return;
  }
  enable_tcp_option(*socket, TCP_NODELAY);
  connection_ = Connection(std::move(*socket));
  watch_.emplace(reactor, connection_.socket().get(), [this](unsigned) { on_ready(); });
  watch_->want(POLLIN, false);
  watch_->want(POLLOUT, true);
}

Result<unsigned> Dialer::advance() {
  if (stage_ == Stage::connecting) {
    const auto stands = is_connected(connection_.socket());
    if (!stands) return stands.error();
    if (!*stands) return unsigned{POLLOUT};
    if (auto begun = connection_.secure(secret_, Connection::Role::dials); !begun)
      return begun.error();
    stage_ = Stage::shaking_hands;
  }
  if (stage_ == Stage::shaking_hands) {
    if (auto event = connection_.shake_hands(); !event || *event != 0 || !relay_request_)
      return event;
    connection_.write(bytes_of(*relay_request_));
    stage_ = Stage::awaiting_relay;
  }
  const ssize_t result =
      connection_.read(std::as_writable_bytes(std::span(&answer_, 1)).subspan(answered_bytes_));
  answered_bytes_ += std::max<ssize_t>(result, 0);
  const bool is_whole = answered_bytes_ == sizeof(answer_);
  if (!is_whole && (result > 0 || result == -EAGAIN)) return unsigned{POLLIN};
  // A port that cannot read the request answers with a header too, of another kind.
  if (!is_whole || answer_.kind != FrameKind::relay) {
    return Error{ErrorCode::unreachable, "the relay failed"};
  }
  connection_.go_clear();
  if (is_summoned_) return 0U;
  relay_request_.reset();
  stage_ = Stage::shaking_hands;
  if (auto begun = connection_.secure(secret_, Connection::Role::dials); !begun) {
    return begun.error();
  }
  return connection_.shake_hands();
}

void Dialer::on_ready() {
  const auto event = advance();
  if (!event) return finish(event.error());
  if (*event == 0) return finish({});
  watch_->want(POLLIN, *event == POLLIN);
  watch_->want(POLLOUT, *event == POLLOUT);
}

void Dialer::finish(Result<void> outcome) {
  if (watch_) watch_->stop();
  Connection connection = std::move(connection_);
  const Callback callback = std::move(callback_);
  outcome ? callback(std::move(connection)) : callback(outcome.error());
}

}  // namespace ferrule
