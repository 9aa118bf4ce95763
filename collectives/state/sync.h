// One peer's side of a sync. In each round the members gather their claims, decide alike, and carry
// out the downloads. A peer that is lost on the way costs only another round.
//
// A peer that expects nothing to move hashes its state before the first round, which is then the
// only one. A peer that expects a download claims only a sample at first. It hashes the rest while
// that moves, or as soon as the election depends on it.
#pragma once

#include <unordered_map>

#include "collectives/state/chunk_access.h"
#include "collectives/state/sync_io.h"
#include "collectives/state/tensors.h"

namespace ferrule {

/// What a peer remembers of one state, from its last sync of it, failed or not.
struct SyncRecord {
  Standing standing = Standing::joiner;
  std::uint64_t newest_seen = 0;
  bool torn = false;             ///< A download was cut short.
  std::uint64_t admissions = 0;  ///< See `SyncSettings`.
};

/// Since the peer joined, by the digest of the layout.
using SyncHistory = std::unordered_map<std::uint64_t, SyncRecord>;

struct SyncSettings {
  SyncStrategy strategy = SyncStrategy::popular;
  Duration timeout{};
  /// How long after its deadline a download may take to end, as when it waits for a verdict.
  Duration grace{};
  cuda::Lease* lease = nullptr;  ///< As for `ChunkAccess`.
  /// Makes a receive-only peer a donor once it has the winner's state. It still never wins.
  bool passes_on = false;
  /// Grows whenever the group admits peers. The next sync then expects to have something to move.
  std::uint64_t admissions = 0;
  SyncProgress progress{};  ///< It must not throw.
};

/// Leaves `SyncReport::members` to the caller.
Result<SyncReport> sync_state(SyncIo& io, Tensors& tensors, SyncHistory& history,
                              const SyncSettings& settings);

}  // namespace ferrule
