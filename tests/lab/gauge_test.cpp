// The gauge on a kernel that reports a round trip, and not the least one.
#include "engine/stream/gauge.h"

#include <gtest/gtest.h>
#include <linux/tcp.h>

namespace {

std::uint32_t round_trip_us = 0;

}  // namespace

// This takes the place of the C library's.
int getsockopt(int, int, int, void* value, socklen_t*) noexcept {
  static_cast<tcp_info*>(value)->tcpi_rtt = round_trip_us;
  return 0;
}

namespace ferrule {
namespace {

std::int64_t least_us(const Descriptor& socket, std::uint32_t current_us) {
  round_trip_us = current_us;
  return read_gauge(socket).least_round_trip.count();
}

TEST(Gauge, KeepsTheLeastRoundTripOfEachSocketWhileAQueueGrows) {
  Descriptor first;
  EXPECT_EQ(least_us(first, 0), 0);
  EXPECT_EQ(least_us(first, 50'000), 50'000);
  const Descriptor moved = std::move(first);
  EXPECT_EQ(least_us(moved, 90'000), 50'000);
  EXPECT_EQ(least_us(moved, 40'000), 40'000);
  EXPECT_EQ(least_us(moved, 90'000), 40'000);
  EXPECT_EQ(least_us(Descriptor(), 90'000), 90'000);
}

}  // namespace
}  // namespace ferrule
