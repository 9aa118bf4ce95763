#include "engine/link/relay.h"

#include <sys/resource.h>

#include <algorithm>

namespace ferrule {
namespace {

std::size_t affordable_pairs() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::min<std::size_t>(files.rlim_cur / 4, max_relayed_connections);
}

/// The answer fits a fresh connection, and a failure shows at the next read.
Descriptor answer(Connection connection) {
  connection.write(bytes_of(FrameHeader{.kind = FrameKind::relay}));
  return connection.release();
}

}  // namespace

Relay::Relay(Reactor& reactor) : reactor_(reactor), timer_(reactor, [this] { sweep(); }) {}

Relay::Pair* Relay::add(Greeting request) {
  sweep();
  if (pairs_.size() >= affordable_pairs()) return nullptr;
  Pair& pair = pairs_.emplace_back();
  pair.request = request.hello;
  pair.first = std::move(request.connection);
  pair.deadline = Clock::now() + hello_timeout;
  timer_.fire_by(pair.deadline);
  return &pair;
}

void Relay::dial(Greeting request, const std::string& address) {
  Pair* pair = add(std::move(request));
  if (pair == nullptr) return;
  pair->dialer.emplace(reactor_, Route{address}, nullptr, [this, pair](Result<Connection> asked) {
    if (!asked) return void(pairs_.remove_if([pair](const Pair& one) { return &one == pair; }));
    pair->pipe =
        std::make_unique<RelayPipe>(reactor_, answer(std::move(pair->first)), asked->release());
    pair->deadline = never;
  });
}

void Relay::meet(Greeting request) {
  const auto pair = std::find_if(pairs_.begin(), pairs_.end(), [&](const Pair& waiting) {
    return waiting.first && std::ranges::equal(bytes_of(waiting.request), bytes_of(request.hello));
  });
  if (pair == pairs_.end()) return void(add(std::move(request)));
  pair->pipe = std::make_unique<RelayPipe>(reactor_, answer(std::move(pair->first)),
                                           answer(std::move(request.connection)));
  pair->deadline = never;
}

void Relay::sweep() {
  pairs_.remove_if([now = Clock::now()](const Pair& pair) {
    return pair.pipe ? pair.pipe->ended() : pair.deadline <= now;
  });
  TimePoint next = never;
  for (const Pair& pair : pairs_) next = std::min(next, pair.deadline);
  timer_.fire_by(next);
}

void Relay::close_epochs(const std::function<bool(std::uint64_t epoch)>& has_ended) {
  pairs_.remove_if([&](const Pair& pair) { return has_ended(pair.request.call); });
}

void Relay::close_all() {
  timer_.cancel();
  pairs_.clear();
}

}  // namespace ferrule
