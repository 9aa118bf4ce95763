#include "engine/stream/path_meter.h"

#include <algorithm>
#include <utility>

namespace ferrule {
namespace {

/// A stream has at most 4 MiB on the way with Linux's defaults. So this starts at about 5 Gbit/s.
constexpr Duration round_trip_per_stream = std::chrono::milliseconds(6);
constexpr std::size_t least_long_streams = 4;
/// Nearly what one stream can have on the way. On a slow path, more streams than a load needs
/// overrun the queue together, and the call then waits for the one that has lost most.
constexpr std::size_t first_load_per_stream = 3 << 20;
/// In bytes a second: 2 Gbit/s, until the path has shown more. The first call's waves pile up
/// during slow start, and with fewer of them the path would idle just as it has reached its rate.
constexpr double assumed_rate = 250e6;
constexpr Duration slowly_starting_round_trip = std::chrono::milliseconds(30);
constexpr int round_trips_per_period = 3;
/// A smaller rise in rate is noise.
constexpr double real_gain = 1.15;

}  // namespace

PathMeter::PathMeter(Duration round_trip)
    : round_trip_(round_trip),
      streams_(round_trip < long_round_trip
                   ? 1
                   : std::clamp<std::size_t>(round_trip / round_trip_per_stream + 1,
                                             least_long_streams, max_streams)),
      load_per_stream_(first_load_per_stream),
      best_rate_(assumed_rate) {}

void PathMeter::observe(std::size_t bytes, Duration elapsed, bool backlogged) {
  period_bytes_ += bytes;
  period_ += elapsed;
  period_backlogged_ = period_backlogged_ && backlogged;
  if (period_ < round_trips_per_period * round_trip_) return;
  const double rate =
      static_cast<double>(std::exchange(period_bytes_, 0)) / to_seconds(std::exchange(period_, {}));
  best_rate_ = std::max(best_rate_, rate);
  // The streams double once their rate has levelled out, and again for as long as that helps.
  const bool level = rate < real_gain * std::exchange(last_rate_, rate);
  if (std::exchange(period_backlogged_, true) && level && round_trip_ >= long_round_trip &&
      rate > real_gain * rate_before_growth_) {
    rate_before_growth_ = rate;
    streams_ = std::min(2 * streams_, max_streams);
    load_per_stream_ = std::max<std::size_t>(load_per_stream_ / 2, 1);
  }
}

std::size_t PathMeter::streams_for(std::size_t load_bytes) const {
  return std::max<std::size_t>((load_bytes + load_per_stream_ - 1) / load_per_stream_,
                               least_busy_streams);
}

bool PathMeter::starts_slowly() const { return round_trip_ >= slowly_starting_round_trip; }

std::size_t PathMeter::bytes_on_the_way() const {
  return round_trip_ < long_round_trip
             ? 0
             : static_cast<std::size_t>(best_rate_ * to_seconds(round_trip_));
}

}  // namespace ferrule
