// One connection between two followers, as a flow of their frames.
#pragma once

#include <deque>
#include <functional>

#include "collectives/publishing/follower_io.h"
#include "engine/stream/stream.h"

namespace ferrule::publishing {

class Wire final : StreamHandler {
 public:
  /// Any of them may destroy the wire.
  struct Callbacks {
    std::function<void(const Frame&)> on_frame;  ///< Pings too.
    std::function<void()> on_sent;
    std::function<void()> on_closed;
  };

  /// The kernel takes up to about `queued_bytes` that it cannot send yet.
  Wire(Reactor& reactor, Connection connection, int queued_bytes, Callbacks callbacks);

  void send(const Frame& frame);
  [[nodiscard]] std::size_t backlog_bytes() const { return stream_->backlog_bytes(); }
  /// Whether an `on_sent` is to come. None does for small frames.
  [[nodiscard]] bool is_sending() const { return !outgoing_.empty(); }

  void hold_back(bool is_held) { stream_->hold_back(is_held); }

  /// Pings, if nothing else is on its way.
  void tick();
  /// The ticks since anything has arrived. Unlike a clock, they stop while this process is frozen.
  [[nodiscard]] std::size_t silent_ticks() const {
    return stream_->arrivals() == arrivals_ ? silent_ticks_ : 0;
  }

 private:
  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
  std::byte* place(const FrameHeader& header) override;
  void on_placed(const FrameHeader& header) override;
  void on_sent(std::uint64_t token) override;
  void on_closed(const Error& cause) override;
  void deliver(const FrameHeader& header, Bytes payload) const;

  Callbacks callbacks_;
  std::uint64_t arrivals_ = 0;
  std::size_t silent_ticks_ = 0;
  Bytes incoming_;
  std::deque<Bytes> outgoing_;
  StreamPtr stream_;  // Last, so that it lets go of the two above before they are freed.
};

}  // namespace ferrule::publishing
