// The connections that this peer passes on for members that cannot reach each other.
#pragma once

#include <list>

#include "engine/link/relay_pipe.h"
#include "engine/net/dialer.h"

namespace ferrule {

class Relay {
 public:
  Relay(Reactor& reactor, SecretPtr secret) : reactor_(reactor), secret_(std::move(secret)) {}

  /// Dials `address`, tells the member that asked, and joins the two. If the dial fails, it hangs
  /// up.
  void open(Connection asking, const std::string& address);
  void close_all() { pairs_.clear(); }

 private:
  struct Pair {
    Connection asking;
    std::optional<Dialer> dialer;
    std::unique_ptr<RelayPipe> pipe;
  };

  Reactor& reactor_;
  SecretPtr secret_;
  std::list<Pair> pairs_;
};

}  // namespace ferrule
