// One TCP stream of a bundle. Each frame on it follows an envelope, which numbers and checks it.
#pragma once

#include <optional>

#include "engine/base/slot_pool.h"
#include "engine/stream/carrier_io.h"
#include "engine/stream/stream.h"

namespace ferrule {

class BundledStream final : public CarrierIo, StreamHandler {
 public:
  /// Each may close the stream, and none is called from `send`.
  class Owner {
   public:
    /// The frame is whole and intact. Without content there is none.
    virtual void on_envelope(const Envelope& envelope, const FrameHeader& header,
                             std::span<const std::byte> payload) = 0;
    /// As `StreamHandler::on_sent`, with the envelope's number.
    virtual void on_written(std::uint64_t number) = 0;
    /// The stream has closed. With `protocol` it carried something corrupt.
    virtual void on_lost(BundledStream& stream, const Error& cause) = 0;

   protected:
    ~Owner() = default;
  };

  BundledStream(Reactor& reactor, Connection connection, SlotPool& slots, bool checksums,
                Owner& owner);

  void send(const Envelope& envelope, const FrameHeader& header, const std::byte* payload) override;
  bool let_go() override { return stream_->let_go(); }
  void pace(std::uint64_t bytes_per_second) override;
  void close(bool orderly) override;

  [[nodiscard]] std::size_t backlog_bytes() const override { return stream_->backlog_bytes(); }
  [[nodiscard]] Gauge gauge() const override;
  bool heard() override;

 private:
  [[nodiscard]] bool awaits(const FrameHeader& header) const;
  void fail_corrupt();

  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
  std::byte* place(const FrameHeader& header) override;
  void on_placed(const FrameHeader& header) override;
  void on_sent(std::uint64_t token) override { owner_.on_written(token); }
  void on_closed(const Error& cause) override;

  SlotPool& slots_;
  int socket_;  // Of `stream_`.
  std::uint64_t pace_ = UINT64_MAX;
  bool checksums_;
  Owner& owner_;
  std::optional<FrameHeader> envelope_;  // Of the frame that comes next.
  Slot slot_;
  bool had_frame_ = false;
  std::uint64_t arrivals_seen_ = 0;
  StreamPtr stream_;  // Last, since it borrows the slot.
};

}  // namespace ferrule
