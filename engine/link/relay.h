// The connections that a member or the master passes on for peers that cannot reach each other.
//
// TLS with the relay only shows that a peer has the secret. It ends with the relay's answer, and
// the two peers then shake hands with each other, so the relay moves bytes that it cannot read.
#pragma once

#include <list>

#include "engine/link/relay_pipe.h"
#include "engine/net/acceptor.h"
#include "engine/net/dialer.h"

namespace ferrule {

/// A relay also leaves its process half of its descriptors.
inline constexpr std::size_t max_relayed_connections = 2048;

/// It hangs up on a request that it cannot serve. Each request names its epoch in `call`.
class Relay {
 public:
  explicit Relay(Reactor& reactor);

  /// Dials `address`, and joins that connection to the one that asked.
  void dial(Greeting request, const std::string& address);
  /// Joins the two connections that show the same ticket in `tag`.
  void meet(Greeting request);

  void close_epochs(const std::function<bool(std::uint64_t epoch)>& has_ended);
  void close_all();

 private:
  struct Pair {
    FrameHeader request;
    Connection first;
    TimePoint deadline = never;  ///< Set while it waits for a second connection to come.
    std::optional<Dialer> dialer{};
    std::unique_ptr<RelayPipe> pipe{};
  };

  /// Null if there is no room.
  Pair* add(Greeting request);
  void sweep();

  Reactor& reactor_;
  Timer timer_;
  std::list<Pair> pairs_;
};

}  // namespace ferrule
