// All that a sync needs of its group. A communicator provides it, and so does the simulator.
#pragma once

#include <ferrule/result.h>

#include <span>
#include <string>
#include <vector>

#include "collectives/state/election.h"
#include "engine/base/clock.h"

namespace ferrule {

/// Its network is that of the last `gather`.
class SyncIo : public SyncNetwork {
 public:
  // Collectives. Each has one outcome on all survivors, and is `peer_lost` if the members changed.
  virtual Result<std::vector<Claim>> gather(const Claim& own, Duration timeout) = 0;
  virtual Result<void> broadcast(std::span<std::byte> bytes, int root, Duration timeout) = 0;

  // Messages. Those between two peers match in order, and only within the round that a `gather`
  // began. The bytes are borrowed until `finish_oldest` has returned for them.
  virtual void send(std::span<const std::byte> bytes, int to, TimePoint deadline) = 0;
  virtual void receive(std::span<std::byte> bytes, int from, TimePoint deadline) = 0;
  virtual Result<void> finish_oldest() = 0;

  virtual void leave() = 0;
  /// For an exception: ends the borrows of all messages at once, at the price of leaving the group.
  virtual void abandon() noexcept {}

  // As of the last collective.
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual std::string describe(int rank) const = 0;

  [[nodiscard]] virtual TimePoint now() const = 0;

 protected:
  ~SyncIo() = default;
};

}  // namespace ferrule
