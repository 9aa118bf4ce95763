// The memory that the two ends of a shared stream have in common: one of these for each direction.
//
// All its atomics are sequentially consistent. Each side sets its own word before it looks at the
// other's, so of two that act at once, at least one sees the other.
#pragma once

#include <atomic>

#include "engine/base/slot_pool.h"
#include "engine/net/frame.h"
#include "engine/stream/peer_memory.h"

namespace ferrule {

struct SharedRing {
  static constexpr std::size_t line_bytes = 64;
  static constexpr std::size_t data_bytes = 2 * mib;
  /// In place of a header's magic: the next frame is at the start of the ring.
  static constexpr std::uint16_t wrap_marker = 0;

  /// Each frame begins with one. A payload that is not lent follows it.
  struct Line {
    FrameHeader header;
    Whereabouts where;
    std::uint64_t refused = 0;  ///< The reader sets it if it could not read a lent payload.
  };
  static_assert(sizeof(Line) == line_bytes);
  static_assert(data_bytes >= 2 * (max_slot_bytes + line_bytes));

  static constexpr std::size_t footprint(const FrameHeader& header) {
    const std::size_t payload_bytes = header.lent ? 0 : std::size_t{header.length};
    return line_bytes + round_up(payload_bytes, line_bytes);
  }

  // Positions count all the bytes that ever went through the ring.
  alignas(line_bytes) std::atomic<std::uint64_t> written;
  alignas(line_bytes) std::atomic<std::uint64_t> read;
  alignas(line_bytes) std::atomic<std::uint32_t> reader_asleep;
  std::atomic<std::uint32_t> writer_asleep;

  /// The reader is busy with a lent payload, so the writer must keep its memory as it is.
  alignas(line_bytes) std::atomic<std::uint32_t> reading;
  /// The writer has stopped waiting for that, and what was read may be wrong.
  std::atomic<std::uint32_t> overrun;
  /// The writer has taken back the payloads that it lent before this position.
  std::atomic<std::uint64_t> revoked_below;
  /// Of a word in the writer's memory that is always 0. See `PeerMemory::copy`.
  std::atomic<std::uint64_t> zero_address;

  alignas(line_bytes) std::byte data[data_bytes];
};

}  // namespace ferrule
