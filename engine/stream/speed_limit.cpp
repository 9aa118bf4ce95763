#include "engine/stream/speed_limit.h"

#include <algorithm>
#include <utility>

#include "engine/stream/path_meter.h"

namespace ferrule {
namespace {

/// A path that queues is overrun if it loses more than this part of what it delivers. Other traffic
/// on a full path causes far less, and there the streams keep their share.
constexpr double overrun_loss = 0.04;
constexpr double cut = 0.92;
constexpr double deepest_cut = 0.8;
/// Each survey without an overrun raises the limit by this much more than the last. So it lingers
/// near the path's rate, and yet soon takes up what other traffic has left.
constexpr double rise_step = 0.01;
/// As fast as BBR probes.
constexpr double rise_without_queue = 1.25;
/// A limit this far above what the streams deliver no longer holds them back.
constexpr double idle_limit = 2;
/// A cut shows after a round trip, and as long again in full queues.
constexpr int round_trips_to_effect = 3;

}  // namespace

void SpeedLimit::observe(const Survey& survey, Duration elapsed, bool bulk_waits) {
  until_effect_ -= std::min(until_effect_, elapsed);
  if (round_trip_ < long_round_trip) return;
  const double rate = survey.bytes_per_second;
  if (rate == 0 || until_effect_ > Duration::zero()) return;
  best_rate_ = std::max(best_rate_, rate);
  const auto lost_bytes = static_cast<double>(survey.lost_bytes);
  if (survey.path_queues && lost_bytes > overrun_loss * rate * to_seconds(elapsed)) {
    if (limit_) {
      limit_ = std::clamp(rate, deepest_cut * *limit_, cut * *limit_);
    } else if (std::exchange(was_overrun_, true)) {
      // The first overrun is that of slow start, when the rates do not yet tell what the path has.
      limit_ = best_rate_;
    }
    rise_ = 1;
    until_effect_ = round_trips_to_effect * round_trip_;
  } else if (limit_ && (bulk_waits || rate > deepest_cut * *limit_)) {
    rise_ += rise_step;
    *limit_ *= survey.path_queues ? rise_ : std::max(rise_, rise_without_queue);
    if (*limit_ > idle_limit * best_rate_) limit_.reset();
  }
}

}  // namespace ferrule
