// The order of a ring from measured rates: an asymmetric travelling-salesman problem.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/base/clock.h"

namespace ferrule {

/// `rates[from][to]` in bytes a second, or 0 where `from` cannot send to `to`.
using RateMatrix = std::vector<std::vector<std::uint64_t>>;

/// The ranks in the order of the ring, from rank 0. Its slowest link is as fast as possible, and of
/// such rings it has the least sum of 1 / rate, where a rate of 0 counts as 1. Exact for small
/// groups; for larger ones it is the best that was found within `budget`.
std::vector<int> solve_ring(const RateMatrix& rates, Duration budget);

}  // namespace ferrule
