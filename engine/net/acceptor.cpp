#include "engine/net/acceptor.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "engine/loop/reactor.h"

namespace ferrule {

void refuse_corrupt(Reactor& reactor, const Greeting& greeting) {
  reactor.counters().corrupt_frames += 1;
  reset_connection(greeting.connection.socket());
}

Acceptor::Acceptor(Reactor& reactor, Descriptor listener, SecretPtr secret, Callback callback)
    : reactor_(reactor),
      listener_(std::move(listener)),
      secret_(std::move(secret)),
      callback_(std::move(callback)),
      watch_(reactor, listener_.get(), [this](unsigned) { accept(); }),
      timer_(reactor, [this] { on_timer(); }) {}

void Acceptor::accept() {
  // A bounded batch, so that a flood of connections cannot keep the reactor from its members.
  for (int taken = 0; taken < 16; ++taken) {
    Descriptor socket = Descriptor::closed_on_fork([this] {
      return ::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    });
    if (!socket) {
      if (errno == EAGAIN || errno == ECONNABORTED) return;
      // Out of descriptors or memory. The listener stays readable, so pause instead of spinning.
      if (!strangers_.empty()) return drop(strangers_.begin());
      if (!vouched_.empty()) return drop(vouched_.begin());
      watch_.want(POLLIN, false);
      return timer_.fire_by(Clock::now() + std::chrono::milliseconds(100));
    }
    adopt(std::move(socket));
  }
}

void Acceptor::adopt(Descriptor socket) {
  Connection connection(std::move(socket));
  if (!connection.secure(secret_, Connection::Role::accepts)) return;
  enable_tcp_option(connection.socket(), TCP_NODELAY);
  if (strangers_.size() == max_silent_connections) drop(strangers_.begin());
  // It joins the list only once nothing more can throw.
  std::list<Stranger> arrival(1);
  const auto stranger = arrival.begin();
  stranger->deadline = Clock::now() + hello_timeout;
  stranger->watch = std::make_unique<Watch>(reactor_, connection.socket().get(),
                                            [this, stranger](unsigned) { on_ready(stranger); });
  stranger->greeting.connection = std::move(connection);
  strangers_.splice(strangers_.end(), arrival);
  timer_.fire_by(stranger->deadline);
  on_ready(stranger);
}

void Acceptor::on_ready(Position stranger) {
  stranger->shaken ? read(stranger) : shake_hands(stranger);
}

void Acceptor::shake_hands(Position stranger) {
  Connection& connection = stranger->greeting.connection;
  const auto event = connection.shake_hands();
  if (!event) {
    // OpenSSL does not answer every client that speaks no TLS, so this is its alert
    // `protocol_version`.
    constexpr std::uint8_t alert[] = {std::uint8_t(tls_alert), 3, 3, 0, 2, 2, 70};
    ::send(connection.socket().get(), alert, sizeof(alert), MSG_NOSIGNAL);
    return drop(stranger);
  }
  if (connection.vouched() && !stranger->vouched) {
    if (vouched_.size() == max_vouched_connections) drop(vouched_.begin());
    stranger->vouched = true;
    vouched_.splice(vouched_.end(), strangers_, stranger);
  }
  stranger->watch->want(POLLIN, *event != POLLOUT);
  stranger->watch->want(POLLOUT, *event == POLLOUT);
  stranger->shaken = *event == 0;
  if (stranger->shaken) read(stranger);
}

void Acceptor::read(Position stranger) {
  Greeting& greeting = stranger->greeting;
  const auto missing =
      std::as_writable_bytes(std::span(&greeting.hello, 1)).subspan(stranger->received);
  const ssize_t result =
      secret_ ? greeting.connection.read(missing)
              : receive_with_descriptor(greeting.connection.socket(), greeting.attached, missing);
  if (result == -EAGAIN || result == -EINTR) return;
  if (result <= 0) return drop(stranger);
  stranger->received += static_cast<std::size_t>(result);
  if (!check_header_start(bytes_of(greeting.hello).first(stranger->received))) {
    // Our own header tells a client of another version which one we speak.
    greeting.connection.write(bytes_of(FrameHeader{}));
    return drop(stranger);
  }
  if (stranger->received < sizeof(FrameHeader)) return;
  Greeting complete = std::move(greeting);
  drop(stranger);
  if (complete.hello.length != 0) return refuse_corrupt(reactor_, complete);
  callback_(std::move(complete));
}

void Acceptor::drop(Position stranger) {
  stranger->watch->stop();
  reactor_.retire(std::move(stranger->watch));
  (stranger->vouched ? vouched_ : strangers_).erase(stranger);
}

void Acceptor::on_timer() {
  watch_.want(POLLIN, true);
  for (std::list<Stranger>* list : {&strangers_, &vouched_}) {
    while (!list->empty() && list->front().deadline <= Clock::now()) drop(list->begin());
    if (!list->empty()) timer_.fire_by(list->front().deadline);
  }
}

}  // namespace ferrule
