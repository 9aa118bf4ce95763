// Whether a collective call may run in an epoch other than the one in which it was made.
//
// All the rules of `OnPeerLoss` and `restore` are here. Peers can get different answers, since
// their clocks and their progress differ. The ledger catches that: a call that fails here becomes
// void, and a call that is void on only some peers is a mismatch, which fails it on all.
#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>

#include <optional>

#include "master/control/messages.h"

namespace ferrule {

struct RetryPolicy {
  OnPeerLoss on_peer_loss = OnPeerLoss::fail;
  /// The epoch that the caller knew when it made the call. It is null before admission, and the
  /// call keeps it alive.
  const Epoch* believed = nullptr;
  /// An attempt that fails leaves all the input that the next one needs, or restores it.
  bool keeps_input = true;
  /// One of the buffers has a part for each rank, so it fits only the believed members.
  bool has_parts = false;
  std::optional<int> root{};  ///< A rank among the believed members.
  /// It fails if the members change, whatever `on_peer_loss` says.
  bool needs_same_members = false;

  /// Refuses options that contradict each other.
  [[nodiscard]] Result<void> validate() const;

  // The ledger asks these three in this order. An error is the outcome of the call.

  /// When the call is submitted, and again in each new epoch.
  [[nodiscard]] Result<void> may_run_among(const Epoch& epoch) const;
  /// In each new epoch, for a call that the verdict did not commit.
  [[nodiscard]] Result<void> may_carry_over(const Epoch& epoch, bool had_started,
                                            bool timed_out) const;
  /// When the call is about to start.
  [[nodiscard]] Result<void> may_start_in(const Epoch& epoch) const;

  /// The rank that the root has in that epoch, or -1 if it is gone. It is 0 without a root.
  [[nodiscard]] int root_in(const Epoch& epoch) const;
  [[nodiscard]] bool retries() const { return on_peer_loss != OnPeerLoss::fail; }
  [[nodiscard]] std::uint64_t believed_roster() const { return believed ? believed->roster : 0; }
};

}  // namespace ferrule
