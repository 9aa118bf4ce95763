// Keeps the streams of a bundle from overrunning their path together. No I/O.
//
// Each stream's congestion control allows itself more than its share, and BBR hardly minds losses.
// Together they can lose a fifth of all they send. The path stays full, but some stream then
// collapses, and the whole call waits for the slices that it holds. So once a path has been
// overrun, the streams are paced at about the rate that it has delivered.
#pragma once

#include <optional>

#include "engine/base/clock.h"

namespace ferrule {

class SpeedLimit {
 public:
  /// What the streams that have slices on the way have seen since the last survey.
  struct Survey {
    std::size_t busy_streams = 0;
    bool path_queues = false;
    std::size_t lost_bytes = 0;
    double bytes_per_second = 0;  ///< At which they deliver, all together.
  };

  explicit SpeedLimit(Duration round_trip) : round_trip_(round_trip) {}

  /// `bulk_waits` says that the streams could not take all that there was to send.
  void observe(const Survey& survey, Duration elapsed, bool bulk_waits);

  /// In bytes a second, for all streams together. It is empty while there is none.
  [[nodiscard]] std::optional<double> limit() const { return limit_; }
  [[nodiscard]] bool was_overrun() const { return was_overrun_; }

 private:
  Duration round_trip_;
  std::optional<double> limit_;
  double best_rate_ = 0;
  double rise_ = 1;
  bool was_overrun_ = false;
  Duration until_effect_{};  // Of the last cut.
};

}  // namespace ferrule
