// One stream of a bundle, as the bundle's state machines see it: TCP, or a simulator's model.
#pragma once

#include "engine/loop/events.h"
#include "engine/net/frame.h"
#include "engine/stream/envelope.h"
#include "engine/stream/gauge.h"

namespace ferrule {

/// None of these calls back.
class CarrierIo : public Retirable {
 public:
  /// An ordered frame is copied, and a bulk one borrowed.
  virtual void send(const Envelope& envelope, const FrameHeader& header,
                    const std::byte* payload) = 0;
  /// As `Stream::let_go`, for what it sends.
  [[nodiscard]] virtual bool let_go() = 0;
  /// Has TCP send no faster than this. `UINT64_MAX` is no limit.
  virtual void pace(std::uint64_t /*bytes_per_second*/) {}
  /// An orderly close of the last stream tells the other end that the bundle has ended.
  virtual void close(bool orderly) = 0;

  [[nodiscard]] virtual std::size_t backlog_bytes() const = 0;
  /// Over TCP this is a system call, so it is made only where the answer matters.
  [[nodiscard]] virtual Gauge gauge() const = 0;
  /// Whether a frame, or part of a slice, has come since the last call.
  virtual bool heard() = 0;
};

}  // namespace ferrule
