#pragma once

#include <ferrule/communicator.h>

namespace ferrule::detail {

/// What the PyTorch backend needs beyond the public API.
struct Internals {
  /// Makes a send or a receive time out now, unless it has ended. A collective is not affected.
  /// Other threads may be in `ready_within` meanwhile, but not in `wait`.
  static void expire(const Pending& pending);

  /// Whether this peer left the group because it needed a verdict, and none came from the master.
  /// That tells this cause of `outcome_unknown` from an eviction or an abort.
  [[nodiscard]] static bool lacked_verdict(const Communicator& communicator);
};

}  // namespace ferrule::detail
