// Measures the rate toward one peer: sends zeros for a short while, and times their echoes. No I/O.
#pragma once

#include <optional>

#include "engine/base/clock.h"
#include "engine/base/memory.h"
#include "engine/net/frame.h"

namespace ferrule {

inline constexpr std::size_t probe_frame_bytes = 64 * kib;

class Probe {
 public:
  /// The length of the frame to send now, if any is due.
  std::optional<std::size_t> next_frame(TimePoint now);
  void on_echo(std::size_t bytes, TimePoint now);
  /// In bytes a second, once all is echoed.
  [[nodiscard]] std::optional<std::uint64_t> rate() const;

 private:
  int empty_sent_ = 0;
  int empty_echoed_ = 0;
  TimePoint began_;
  Duration duration_{};
  std::uint64_t sent_bytes_ = 0;
  std::uint64_t echoed_bytes_ = 0;
  TimePoint echoed_at_;
  /// The last echo of the first half, in which TCP is still gaining speed.
  std::uint64_t warm_bytes_ = 0;
  TimePoint warm_at_;
};

}  // namespace ferrule
