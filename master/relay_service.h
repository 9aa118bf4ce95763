// The master's relay. It has a thread of its own, so that no relayed byte delays a verdict.
#pragma once

#include <optional>
#include <set>

#include "engine/link/relay.h"
#include "engine/loop/reactor.h"

namespace ferrule {

/// All calls come from one thread at a time, outside its reactor.
class RelayService {
 public:
  explicit RelayService(std::unique_ptr<Reactor> reactor);
  RelayService(const RelayService&) = delete;
  RelayService& operator=(const RelayService&) = delete;
  ~RelayService();

  /// Serves these epochs from now on, and closes the connections of all others.
  void serve(std::set<std::uint64_t> epochs);
  void take(Greeting request);

 private:
  std::set<std::uint64_t> epochs_;
  std::unique_ptr<Reactor> reactor_;
  std::optional<Relay> relay_;
};

}  // namespace ferrule
