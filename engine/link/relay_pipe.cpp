#include "engine/link/relay_pipe.h"

#include <poll.h>

#include <cerrno>

namespace ferrule {

RelayPipe::End::End(RelayPipe& pipe, Reactor& reactor, Descriptor opened)
    : connection(std::move(opened)),
      watch(reactor, connection.socket().get(), [&pipe](unsigned) { pipe.move(); }) {}

RelayPipe::RelayPipe(Reactor& reactor, Descriptor one, Descriptor other)
    : ends_{End(*this, reactor, std::move(one)), End(*this, reactor, std::move(other))} {}

void RelayPipe::move() {
  if (move(ends_[0], ends_[1])) move(ends_[1], ends_[0]);
}

bool RelayPipe::move(End& from, End& to) {
  ssize_t result = 0;
  if (from.unsent.empty()) {
    result = from.connection.read(from.received);
    if (result > 0) from.unsent = std::span(from.received).first(result);
  }
  if (!from.unsent.empty()) {
    result = to.connection.write(from.unsent);
    if (result > 0) from.unsent = from.unsent.subspan(result);
  }
  if (result <= 0 && result != -EAGAIN) {
    end(result == 0);
    return false;
  }
  from.watch.want(POLLIN, from.unsent.empty());
  to.watch.want(POLLOUT, !from.unsent.empty());
  return true;
}

void RelayPipe::end(bool orderly) {
  for (End& end : ends_) {
    end.watch.stop();
    const Descriptor socket = end.connection.release();
    orderly ? void(::shutdown(socket.get(), SHUT_RDWR)) : reset_connection(socket);
  }
}

}  // namespace ferrule
