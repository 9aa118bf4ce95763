#include "master/ring/ring_solver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace ferrule::test {
namespace {

using namespace std::chrono_literals;

RateMatrix make_rates(int size, auto rate) {
  RateMatrix rates(size, std::vector<std::uint64_t>(size));
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) rates[from][to] = rate(from, to);
  }
  return rates;
}

std::vector<int> all_ranks(std::size_t size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> checked_ring(const RateMatrix& rates, Duration budget) {
  std::vector<int> ring = solve_ring(rates, budget);
  std::vector<int> sorted = ring;
  std::sort(sorted.begin(), sorted.end());
  EXPECT_EQ(sorted, all_ranks(rates.size()));
  EXPECT_TRUE(ring.empty() || ring[0] == 0);
  return ring;
}

/// The slowest rate and the negated sum of 1 / rate, so that more is better.
std::pair<std::uint64_t, double> merit(const RateMatrix& rates, const std::vector<int>& ring) {
  std::pair<std::uint64_t, double> result{UINT64_MAX, 0};
  int from = ring.back();
  for (const int to : ring) {
    const std::uint64_t rate = rates[std::exchange(from, to)][to];
    result.first = std::min(result.first, rate);
    result.second -= rate == 0 ? 1 : 1 / static_cast<double>(rate);
  }
  return result;
}

TEST(RingSolver, MatchesBruteForce) {
  std::mt19937_64 random(1);
  for (int size = 2; size <= 9; ++size) {
    // Few levels make ties and zeros.
    for (const std::uint64_t levels : {1, 2, 3, 8, 1'000'000}) {
      for (int trial = 0; trial < (size < 8 ? 12 : 2); ++trial) {
        const std::uint64_t unit = trial % 2 == 0 ? 1 : 100'000;
        const auto rates = make_rates(size, [&](int, int) { return random() % levels * unit; });
        std::vector<int> ring = all_ranks(size);
        auto best = merit(rates, ring);
        while (std::next_permutation(ring.begin() + 1, ring.end())) {
          best = std::max(best, merit(rates, ring));
        }
        const auto found = merit(rates, checked_ring(rates, 0s));
        ASSERT_EQ(found.first, best.first) << size << " peers, " << levels << " levels";
        ASSERT_NEAR(found.second, best.second, -best.second * 1e-13);
      }
    }
  }
}

TEST(RingSolver, EntersEachRegionOnce) {
  for (const int regions : {2, 5, 8}) {
    std::mt19937_64 random(regions);
    const auto rates = make_rates(256, [&](int from, int to) {
      return (from % regions == to % regions ? 1'000'000 : 50'000) * (800 + random() % 400);
    });
    const std::vector<int> ring = checked_ring(rates, 500ms);
    int entries = 0;
    for (int place = 0; place < 256; ++place) {
      entries += ring[place] % regions != ring[(place + 1) % 256] % regions;
    }
    EXPECT_EQ(entries, regions);
  }
}

TEST(RingSolver, FindsAPlantedCycle) {
  for (const int size : {14, 15, 40, 256}) {
    std::mt19937_64 random(size);
    auto rates = make_rates(size, [&](int, int) { return random() % 10 * 10'000'000; });
    std::vector<int> cycle = all_ranks(size);
    std::shuffle(cycle.begin(), cycle.end(), random);
    for (int place = 0; place < size; ++place) {
      // Faster decoys lead a greedy ring astray.
      if (place % 8 == 0) rates[cycle[place]][random() % size] = 2'000'000'000;
      rates[cycle[place]][cycle[(place + 1) % size]] = 1'000'000'000;
    }
    EXPECT_EQ(merit(rates, checked_ring(rates, 2s)).first, 1'000'000'000U) << size << " peers";
  }
}

TEST(RingSolver, TakesAnyRatesAndBudget) {
  for (const int size : {0, 1, 3, 15}) {
    for (const std::uint64_t rate : {std::uint64_t{0}, UINT64_MAX}) {
      const auto rates = make_rates(size, [&](int, int) { return rate; });
      for (const Duration budget : {-1ms, 0ms, 10ms}) checked_ring(rates, budget);
    }
  }
  checked_ring(make_rates(20, [](int from, int to) { return from ^ to; }), Duration::max());
}

TEST(RingSolver, StopsAtItsBudget) {
  std::minstd_rand random(1);
  const auto rates = make_rates(1024, [&](int, int) { return random(); });
  const TimePoint start = Clock::now();
  checked_ring(rates, 50ms);
  EXPECT_LT(to_seconds(Clock::now() - start), 2);
}

}  // namespace
}  // namespace ferrule::test
