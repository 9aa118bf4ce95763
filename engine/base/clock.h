#pragma once

#include <chrono>

namespace ferrule {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Duration = Clock::duration;

inline constexpr TimePoint never = TimePoint::max();

/// Longer waits are cut to this, so that adding one to the clock cannot overflow.
inline constexpr std::chrono::milliseconds longest_wait = std::chrono::hours(24 * 365 * 10);

/// For messages.
inline double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace ferrule
