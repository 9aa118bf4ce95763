// How many streams a path needs, and how many bytes it holds, from what it delivers. No I/O.
#pragma once

#include <cstddef>

#include "engine/base/clock.h"

namespace ferrule {

inline constexpr std::size_t max_streams = 128;
/// With two, a loss on one leaves the path to the other.
inline constexpr std::size_t least_busy_streams = 2;

/// One stream fills any path that is shorter.
inline constexpr Duration long_round_trip = std::chrono::milliseconds(1);

class PathMeter {
 public:
  explicit PathMeter(Duration round_trip);

  /// The other end took `bytes` in `elapsed`. `backlogged` says that all streams are full, and the
  /// path is not.
  void observe(std::size_t bytes, Duration elapsed, bool backlogged);

  [[nodiscard]] std::size_t streams() const { return streams_; }
  /// How many of them are to share a load of so many bytes.
  [[nodiscard]] std::size_t streams_for(std::size_t load_bytes) const;
  /// Whether the path is so long that TCP's slow start takes a good part of a large call.
  [[nodiscard]] bool starts_slowly() const;
  /// The best rate so far, times the round trip.
  [[nodiscard]] std::size_t bytes_on_the_way() const;

 private:
  Duration round_trip_;
  std::size_t streams_;
  std::size_t load_per_stream_;
  double best_rate_;
  std::size_t period_bytes_ = 0;
  Duration period_{};
  bool period_backlogged_ = true;
  double last_rate_ = 0;
  double rate_before_growth_ = 0;
};

}  // namespace ferrule
