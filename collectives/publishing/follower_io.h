// All that the state machines of a follower need of the network. A reactor provides it, and so
// does the simulator. docs/protocol.md describes the frames.
#pragma once

#include "collectives/publishing/manifest.h"
#include "engine/base/clock.h"
#include "engine/net/frame.h"

namespace ferrule::publishing {

/// A connection on which one follower, the *source*, serves another. It is never 0 or used again.
using WireId = std::uint64_t;

/// The `tag` of a wish, which replaces the last one for its shard.
enum class Want : std::uint8_t {
  nothing,
  manifest,
  chunks,          ///< Those that the source lacks too are sent when it gets them.
  chunks_at_hand,  ///< Only those that it has now.
};

/// The payload of a wish for chunks is a list of these.
struct WantedChunk {
  Hash base;  ///< Of the block that the asker has in that place, or zero.
  std::uint64_t index = 0;
};

struct Frame {
  FrameKind kind = FrameKind::ping;
  Root root = 0;
  std::uint64_t sequence = 0;  ///< Of the edition, in a wish.
  std::uint32_t shard = 0;
  std::uint32_t tag = 0;  ///< A `Want`, or the index of a chunk.
  Bytes payload{};        ///< Never null in a frame that has arrived.
};

struct SourceState {
  WireId wire = 0;          ///< 0 unless one is open.
  bool is_relayed = false;  ///< By the master.
  bool is_quiet = false;    ///< Not even a ping has come for a second.
  bool is_new = false;      ///< Its first dial has only just begun.
};

/// None of these calls back.
class FollowerIo {
 public:
  /// Sends the master a `Follow` soon, if one is there.
  virtual void report() = 0;
  /// Keeps a wire open to each of these sources, and to no other.
  virtual void keep_sources(std::span<const Contact> sources) = 0;
  [[nodiscard]] virtual SourceState state_of(std::uint64_t source) const = 0;
  /// It does nothing if the wire has closed.
  virtual void send(WireId wire, const Frame& frame) = 0;
  /// If this says no, the follower's `advance` is called when that may have changed.
  virtual bool has_room(WireId wire) = 0;

 protected:
  ~FollowerIo() = default;
};

}  // namespace ferrule::publishing
