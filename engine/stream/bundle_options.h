#pragma once

#include <ferrule/flow.h>

#include <functional>

#include "engine/stream/path_meter.h"

namespace ferrule {

/// Its links share them.
inline constexpr std::size_t sprinters_per_reactor = 24;
/// 800 Mbit/s. The regular streams fill a slower path soon enough, and more would overrun it.
inline constexpr std::uint64_t least_rate_for_sprinters = 100'000'000;

struct BundleOptions {
  int rank = 0;  ///< Of the other end, for the log.
  bool checksums = false;
  std::size_t streams = 0;                       ///< 0 adapts.
  std::size_t affordable_streams = max_streams;  ///< The most that it adapts to.
  bool has_backup = false;
  /// Whether a long path gets its streams at once, so that the first slices need not wait for them.
  bool dials_ahead = false;
  /// Extra streams, which shorten the slow start of a long path.
  std::size_t sprinters = 0;
  /// At the end that dials: asks that so many more streams are on their way on that path.
  std::function<void(Path, std::size_t)> dial;
};

}  // namespace ferrule
