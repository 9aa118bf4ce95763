#include "engine/link/relay.h"

namespace ferrule {

void Relay::open(Connection asking, const std::string& address) {
  pairs_.remove_if([](const Pair& pair) { return pair.pipe && pair.pipe->ended(); });
  const auto pair = pairs_.emplace(pairs_.end());
  pair->asking = std::move(asking);
  pair->dialer.emplace(reactor_, Route{address}, secret_, [this, pair](Result<Connection> asked) {
    if (!asked) return void(pairs_.erase(pair));
    pair->asking.write(bytes_of(FrameHeader{.kind = FrameKind::relay}));
    pair->pipe = std::make_unique<RelayPipe>(reactor_, std::move(pair->asking), std::move(*asked));
  });
}

}  // namespace ferrule
