// How the ranks of a communicator become a Ferrule group with the same ranks.
//
// Every rank offers a master. A communicator that is split or shrunk from another meets at the
// offer of its own rank 0, so it depends on no process outside it.
#pragma once

#include <ferrule/communicator.h>

#include "nccl/masters.h"
#include "nccl/unique_id.h"

namespace ferrule::nccl {

/// What a rank knows of a group, and all that it needs to derive another.
struct Roster {
  JoinOptions options;
  /// The address of each rank's master. It is empty under FERRULE_MASTER.
  std::vector<std::string> offers{};
  std::shared_ptr<HostedMaster> own_offer{};
  int rank = 0;
  int ranks = 0;

  /// The roster of these ranks, in this order. The caller is among them, and they all give the same
  /// `occasion`, which they have never given before.
  [[nodiscard]] Roster subset(std::span<const int> members, std::string_view occasion) const;
};

struct Membership {
  Roster roster;
  Communicator communicator;
};

/// Starts the masters that this rank must run. It does not wait for any other rank.
Roster prepare_to_meet(const Invitation& invitation, int rank, int ranks);

// These two block until all ranks have come, or a stop is requested.

/// For the ranks of a unique id, who have yet to learn of each other.
Membership meet_strangers(Roster roster, bool is_fixed, const std::stop_token& stop);
/// For the ranks of a `Roster::subset`.
Membership meet(Roster roster, const std::stop_token& stop);

}  // namespace ferrule::nccl
