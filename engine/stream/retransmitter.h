// Numbers the frames of a bundle, keeps each until it is acknowledged, and recognises those that
// arrive twice. It does no I/O and calls nobody back: its owner asks it what to send.
//
// A small frame is ordered: it is copied, and every envelope acknowledges it. A larger one is bulk:
// it is borrowed, may overtake others, and has an acknowledgement of its own.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "engine/base/counters.h"
#include "engine/net/frame.h"
#include "engine/stream/envelope.h"

namespace ferrule {

/// The stream that a frame went on. This class only remembers and compares its address.
struct Carrier;

class Retransmitter {
 public:
  /// A frame to send now. The header is valid until the frame is acknowledged.
  struct Outgoing {
    Carrier& carrier;
    Envelope::Content content;
    std::uint64_t number;
    const FrameHeader& header;
    const std::byte* payload;
  };

  struct Delivery {
    Carrier* carrier;  ///< Null if the frame was waiting to be sent again.
    std::size_t bytes;
  };

  struct Loss {
    bool hopeful = true;  ///< False if a frame has had `max_setbacks`.
    /// The delivered bulk frames that the carrier still borrowed. They are ready for `release`.
    std::vector<std::uint64_t> delivered;
  };

  /// A frame has a setback in each tick in which it loses its carrier.
  static constexpr int max_setbacks = 16;

  explicit Retransmitter(Counter& resent_frames) : resent_frames_(resent_frames) {}

  // Sending.

  /// True if the payload was copied. Otherwise it is borrowed until `release` returns the token.
  bool queue(const FrameHeader& header, const std::byte* payload, std::uint64_t token);
  /// The next ordered frame for that carrier. A change of carrier starts over with the oldest frame
  /// that is not acknowledged.
  std::optional<Outgoing> next_ordered(Carrier& carrier);
  /// The oldest bulk frame that waits. There must be one.
  Outgoing next_bulk(Carrier& carrier);
  /// The carrier of that bulk frame, which this returns, has let go of the payload.
  Carrier& on_written(std::uint64_t number);
  /// The other end has taken so many ordered frames, modulo 2^32.
  void on_acknowledged(std::uint32_t ordered_taken);
  /// The other end has taken that bulk frame. The result is empty unless this is news.
  std::optional<Delivery> on_delivered(std::uint64_t number);
  /// Forgets a bulk frame and returns its token, if it is delivered and no carrier borrows it.
  std::optional<std::uint64_t> release(std::uint64_t number);
  /// Whatever the carrier has not delivered waits to be sent again.
  Loss on_lost(const Carrier& carrier);
  void tick() { ++ticks_; }
  /// Gives up all payloads and their tokens. No carrier may still borrow one.
  void disown_bulk();
  /// Whether a frame that was disowned may still arrive.
  [[nodiscard]] bool has_disowned_frames() const;

  [[nodiscard]] bool busy() const { return !ordered_.empty() || !bulk_.empty(); }
  [[nodiscard]] bool bulk_waits() const { return !waiting_.empty(); }
  [[nodiscard]] std::size_t waiting_bytes() const;

  // Receiving.

  /// True if the envelope holds a frame that is new and, if it is ordered, the next in order.
  bool take(const Envelope& envelope);
  [[nodiscard]] std::uint32_t ordered_taken() const {
    return static_cast<std::uint32_t>(ordered_taken_);
  }

 private:
  struct Setbacks {
    int count = 0;
    std::int64_t tick = -1;  ///< Of the last one.
  };

  struct Ordered {
    FrameHeader header;
    std::vector<std::byte> payload;
  };

  struct Bulk {
    FrameHeader header;
    const std::byte* payload;
    std::optional<std::uint64_t> token;  ///< Empty once disowned.
    Carrier* carrier = nullptr;          ///< Null while it waits for one.
    bool borrowed = false;               ///< By its carrier.
    bool delivered = false;
    Setbacks setbacks{};
  };

  [[nodiscard]] bool endures(Setbacks& setbacks) const;

  Counter& resent_frames_;
  std::int64_t ticks_ = 0;

  std::deque<Ordered> ordered_;  // The front one has the number `ordered_acknowledged_`.
  std::uint64_t ordered_acknowledged_ = 0;
  const Carrier* ordered_carrier_ = nullptr;
  std::size_t ordered_sent_ = 0;  // How many at the front have gone to that carrier.
  Setbacks ordered_setbacks_;
  std::uint64_t ordered_taken_ = 0;

  std::map<std::uint64_t, Bulk> bulk_;
  std::set<std::uint64_t> waiting_;
  std::uint64_t next_bulk_ = 0;
  std::uint64_t bulk_sent_below_ = 0;  // The frames from here on have never had a carrier.
  std::uint64_t bulk_taken_below_ = 0;
  std::set<std::uint64_t> bulk_taken_;  // Those above.
};

}  // namespace ferrule
