// A collective call as the commit protocol sees it: no buffers, no schedule.
#pragma once

#include <ferrule/result.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "collectives/protocol/resumption.h"
#include "collectives/protocol/retry_policy.h"
#include "engine/base/clock.h"
#include "master/control/messages.h"

namespace ferrule {

/// A call starts only once the one this many before it has committed.
inline constexpr std::size_t call_window = 32;

/// The largest result that may commit early.
inline constexpr std::size_t max_early_bytes = 8192;

/// How a call runs in one epoch.
struct Terms {
  std::uint64_t digest = 0;  ///< Equal on peers that made the same call.
  /// Its result is small, the same everywhere, and depends on every peer. So whoever has it knows
  /// that all made the call, and may return it without a vote.
  bool early = false;
};

class Call {
 public:
  virtual ~Call() = default;

  /// Before each attempt, once the policy has allowed it in that epoch.
  virtual Terms prepare(const Epoch& epoch) = 0;
  /// Runs the schedule as prepared. The end goes to `Ledger::on_held`, but not from within this.
  virtual void start() = 0;
  /// "all_reduce". It must outlive the call.
  [[nodiscard]] virtual std::string_view name() const = 0;
  /// "called all_reduce with 1024 x float32, sum".
  [[nodiscard]] virtual std::string describe() const = 0;
  /// Where an early call's result lies.
  [[nodiscard]] virtual std::span<std::byte> result() const = 0;
  /// Exactly once. `epoch` is the one that the caller learns of with the outcome, if any.
  virtual void finish(Result<void> outcome, const EpochPtr& epoch) = 0;

  std::uint64_t number = 0;  ///< Given by the ledger before the call starts.
  RetryPolicy policy;
  /// Set for a call that goes on from where it was. `start` tells it of each attempt.
  std::optional<Resumption> resumption;
  /// It runs alone, and ends the epoch for this cause: to admit newcomers, or for a new ring.
  std::optional<EpochReport::Cause> ends_epoch;
  TimePoint deadline = never;
  std::optional<Error> refusal;  ///< Its arguments are wrong.
};

}  // namespace ferrule
