#include "engine/stream/speed_limit.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace ferrule {
namespace {

using namespace std::chrono_literals;

/// Streams that would send at `eagerness`, on a path that drops whatever is above its rate.
struct Bottleneck {
  double path_rate = 25e6;
  double eagerness = 50e6;
  SpeedLimit speed_limit{50ms};

  struct Shares {
    double used = 0;
    double lost = 0;
  };

  Shares run(int ticks) {
    Shares shares;
    for (int tick = 0; tick < ticks; ++tick) {
      const double sent = std::min(eagerness, speed_limit.limit().value_or(eagerness));
      const double rate = std::min(sent, path_rate);
      speed_limit.observe({.busy_streams = 8,
                           .path_queues = sent >= 0.9 * path_rate,
                           .lost_bytes = static_cast<std::size_t>((sent - rate) / 10),
                           .bytes_per_second = rate},
                          100ms, true);
      shares.used += rate / path_rate / ticks;
      shares.lost += (sent - rate) / path_rate / ticks;
    }
    return shares;
  }
};

TEST(SpeedLimit, KeepsAnOverrunPathFullWithFewLosses) {
  Bottleneck path;
  path.run(5);
  const auto [used, lost] = path.run(100);
  EXPECT_GT(used, 0.95);
  EXPECT_LT(lost, 0.04);
}

TEST(SpeedLimit, FollowsThePathsRate) {
  Bottleneck path;
  path.run(20);
  path.path_rate /= 4;
  path.run(20);
  EXPECT_LT(path.run(20).lost, 0.04);
  path.path_rate = path.eagerness = 100e6;
  path.run(20);
  EXPECT_EQ(path.run(1).used, 1);
}

TEST(SpeedLimit, LeavesOtherLossesToTcp) {
  const auto is_limited = [](Duration round_trip, bool path_queues, std::size_t lost_bytes) {
    SpeedLimit speed_limit(round_trip);
    for (int tick = 0; tick < 20; ++tick) {
      speed_limit.observe({8, path_queues, lost_bytes, 10e6}, 100ms, true);
    }
    return speed_limit.limit().has_value();
  };
  EXPECT_TRUE(is_limited(50ms, true, 100'000));
  EXPECT_FALSE(is_limited(50ms, true, 10'000));
  EXPECT_FALSE(is_limited(50ms, false, 100'000));
  EXPECT_FALSE(is_limited(100us, true, 100'000));
}

}  // namespace
}  // namespace ferrule
