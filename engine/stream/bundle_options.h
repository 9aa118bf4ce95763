#pragma once

#include <ferrule/flow.h>

#include <functional>

#include "engine/stream/path_meter.h"

namespace ferrule {

struct BundleOptions {
  int rank = 0;  ///< Of the other end, for the log.
  bool checksums = false;
  std::size_t streams = 0;                       ///< 0 adapts.
  std::size_t affordable_streams = max_streams;  ///< The most that it adapts to.
  bool has_backup = false;
  /// Whether a long path gets its streams at once, so that the first slices need not wait for them.
  bool dials_ahead = false;
  /// At the end that dials: asks that so many more streams are on their way on that path.
  std::function<void(Path, std::size_t)> dial;
};

}  // namespace ferrule
