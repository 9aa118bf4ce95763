// Small groups: Held-Karp, once for the slowest link and once for the sum. Large ones: a greedy
// ring, then iterated local search, first against the slowest link and then against the sum. No
// move reverses a part of the ring, since the two directions of a link differ.
#include "master/ring/ring_solver.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <random>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

constexpr int largest_exact_ring = 14;
constexpr double no_ring = std::numeric_limits<double>::infinity();

double seconds_per_byte(std::uint64_t rate) {
  return 1 / static_cast<double>(std::max<std::uint64_t>(rate, 1));
}

/// The ring of least cost, where `extend(cost, rate)` is the cost of a path with one more link.
template <class Cost>
std::vector<int> held_karp(const RateMatrix& rates, auto extend) {
  const int size = static_cast<int>(rates.size());
  const unsigned all = (1U << size) - 1;
  // By the set of ranks on a path and its last one. Rank 0 starts it, and joins the set last.
  std::vector<std::pair<Cost, int>> paths(std::size_t{all + 1} * size);
  for (unsigned set = 2; set <= all; set += set + 1 == all ? 1 : 2) {
    for (int last = 0; last < (set == all ? 1 : size); ++last) {
      if ((set >> last & 1) == 0) continue;
      const unsigned rest = set ^ 1U << last;
      auto& best = paths[set * size + last];
      if (rest == 0) best = {extend(Cost{}, rates[0][last]), 0};
      for (int before = 1; before < size; ++before) {
        if ((rest >> before & 1) == 0) continue;
        const Cost cost = extend(paths[rest * size + before].first, rates[before][last]);
        if (best.second == 0 || cost < best.first) best = {cost, before};
      }
    }
  }
  std::vector<int> ring(size);
  unsigned set = all;
  for (int place = size - 1, last = 0; place > 0; last = ring[place--]) {
    ring[place] = paths[set * size + last].second;
    set ^= 1U << last;
  }
  return ring;
}

std::uint64_t slowest_rate(const RateMatrix& rates, const std::vector<int>& ring) {
  std::uint64_t slowest = rates[ring.back()][ring.front()];
  for (std::size_t place = 1; place < ring.size(); ++place) {
    slowest = std::min(slowest, rates[ring[place - 1]][ring[place]]);
  }
  return slowest;
}

std::vector<int> exact_ring(const RateMatrix& rates) {
  // The complement of a rate falls as the rate rises.
  const auto worst = [](std::uint64_t cost, std::uint64_t rate) { return std::max(cost, ~rate); };
  const std::uint64_t floor = slowest_rate(rates, held_karp<std::uint64_t>(rates, worst));
  return held_karp<double>(rates, [floor](double cost, std::uint64_t rate) {
    return rate < floor ? no_ring : cost + seconds_per_byte(rate);
  });
}

/// Takes the fastest link to a rank that is left, for as long as there is time.
void order_greedily(const RateMatrix& rates, std::vector<int>& ring, TimePoint deadline) {
  for (auto next = ring.begin() + 1; next != ring.end() && Clock::now() < deadline; ++next) {
    const auto& row = rates[next[-1]];
    const auto slower = [&](int one, int other) { return row[one] < row[other]; };
    std::iter_swap(next, std::max_element(next, ring.end(), slower));
  }
}

class RingSearch {
 public:
  RingSearch(const RateMatrix& rates, const std::vector<int>& ring)
      : rates_(rates), size_(static_cast<int>(ring.size())), best_(ring), places_(size_) {
    slowest_ = slowest_rate(rates, ring);
  }

  /// Improves the best ring until `deadline`, or until kicks have long been fruitless. With `raise`
  /// it looks for a ring whose slowest link is faster, and otherwise for a lesser sum.
  void run(bool raise, TimePoint deadline) {
    deadline_ = deadline;
    std::vector<int> kept = best_;
    double kept_cost = no_ring;
    aim(raise);
    adopt(kept);
    pending_ = kept;
    for (int fruitless = 0; fruitless < 40 * size_ && Clock::now() < deadline; ++fruitless) {
      descend();
      const std::uint64_t slowest = slowest_rate(rates_, ring_);
      const double total = total_cost();
      if (slowest >= floor_ && (raise || total < kept_cost)) {
        best_ = ring_;
        slowest_ = slowest;
        fruitless = 0;
        if (raise) {
          aim(raise);
          kept_cost = no_ring;
          pending_ = slow_senders();
          continue;
        }
      }
      if (total <= kept_cost) {
        kept = ring_;
        kept_cost = total;
      } else {
        adopt(kept);
      }
      kick();
    }
  }

  [[nodiscard]] const std::vector<int>& best() const { return best_; }

 private:
  /// A gain of under 1% is noise, and not worth a longer way round.
  void aim(bool raise) {
    floor_ = raise ? std::max(slowest_, slowest_ + 1 + slowest_ / 100) : slowest_;
    penalty_ = size_ * seconds_per_byte(floor_);
  }

  /// A link under the floor costs more than a whole ring above it.
  [[nodiscard]] double cost(int from, int to) const {
    const std::uint64_t rate = rates_[from][to];
    return seconds_per_byte(rate) + (rate < floor_ ? penalty_ : 0);
  }

  [[nodiscard]] int at(int place) const { return ring_[place < size_ ? place : place - size_]; }

  [[nodiscard]] double total_cost() const {
    double total = 0;
    for (int rank = 0; rank < size_; ++rank) total += cost(rank, at(places_[rank] + 1));
    return total;
  }

  [[nodiscard]] std::vector<int> slow_senders() const {
    std::vector<int> ranks;
    for (int place = 0; place < size_; ++place) {
      if (rates_[at(place)][at(place + 1)] < floor_) ranks.push_back(at(place));
    }
    return ranks;
  }

  void adopt(const std::vector<int>& ring) {
    ring_ = ring;
    index();
  }

  void index() {
    for (int place = 0; place < size_; ++place) places_[ring_[place]] = place;
  }

  /// Turns the ring so that `rank` comes first. `index` must follow.
  void turn_to(int rank) { std::rotate(ring_.begin(), ring_.begin() + places_[rank], ring_.end()); }

  /// Swaps the runs of ranks [first, middle) and [middle, last), and marks the new links' senders.
  void swap_runs(int first, int middle, int last) {
    for (const int place : {first, middle, last}) pending_.push_back(ring_[place - 1]);
    std::rotate(ring_.begin() + first, ring_.begin() + middle, ring_.begin() + last);
  }

  void descend() {
    while (!pending_.empty() && Clock::now() < deadline_) {
      const int rank = pending_.back();
      pending_.pop_back();
      improve_link_of(rank);
    }
  }

  /// Makes the best swap of the two runs that follow `rank`, if one pays. A swap that pays does so
  /// at each step from one of its three cuts (Lin and Kernighan), which prunes nearly all of them.
  void improve_link_of(int rank) {
    const int start = places_[rank];
    const int next = at(start + 1);
    const double present = cost(rank, next);
    double best_gain = 0;
    std::array<int, 2> best{};
    for (int middle = 2, tried = 0; middle < size_; ++middle) {
      const int head = at(start + middle);
      if (rates_[rank][head] <= rates_[rank][next]) continue;
      if (++tried % 16 == 0 && (best_gain > 0 || Clock::now() >= deadline_)) break;
      const int tail = at(start + middle - 1);
      const double opened = present - cost(rank, head) + cost(tail, head);
      for (int last = middle + 1; last <= size_; ++last) {
        const double partial = opened - cost(tail, at(start + last));
        if (partial <= 0) continue;
        const int end = at(start + last - 1);
        const double removed = cost(end, at(start + last));
        // Less a margin for rounding, or two equal rings could replace each other for ever.
        const double gain =
            partial + removed - cost(end, next) - (opened + present + removed) / 1e14;
        if (gain > best_gain) best_gain = gain, best = {middle, last};
      }
    }
    if (best_gain == 0) return;
    turn_to(rank);
    swap_runs(1, best[0], best[1]);
    index();
  }

  /// Three runs change to the opposite order, which no single swap undoes. They are mostly short,
  /// and begin at a link under the floor if there is one.
  void kick() {
    const auto below = [&](std::size_t bound) { return static_cast<int>(random_() % bound); };
    const std::vector<int> slow = slow_senders();
    const int longest = below(4) == 0 ? (size_ - 1) / 3 : 4;
    std::array<int, 4> cuts{1};
    for (int cut = 1; cut < 4; ++cut) cuts[cut] = cuts[cut - 1] + 1 + below(longest);
    const int rank = slow.empty() ? below(size_) : slow[below(slow.size())];
    turn_to(at(places_[rank] + size_ + 1 - cuts[below(4)]));
    swap_runs(1, cuts[1], cuts[2]);
    swap_runs(1, cuts[2], cuts[3]);
    index();
  }

  const RateMatrix& rates_;
  const int size_;
  std::vector<int> best_;
  std::uint64_t slowest_ = 0;  ///< Of `best_`.
  std::vector<int> ring_;
  std::vector<int> places_;   ///< In `ring_`, by rank.
  std::vector<int> pending_;  ///< Ranks whose link may be worth replacing.
  std::uint64_t floor_ = 0;
  double penalty_ = 0;
  TimePoint deadline_;
  std::minstd_rand random_;
};

}  // namespace

std::vector<int> solve_ring(const RateMatrix& rates, Duration budget) {
  const TimePoint start = Clock::now();
  budget = std::min<Duration>(budget, longest_wait);
  for (const auto& row : rates) FERRULE_ASSERT(row.size() == rates.size());
  std::vector<int> ring(rates.size());
  std::iota(ring.begin(), ring.end(), 0);
  if (ring.size() < 3) return ring;
  if (ring.size() <= largest_exact_ring) return exact_ring(rates);

  // The last twentieth is for the step that is under way at the deadline.
  const TimePoint deadline = start + budget - budget / 20;
  order_greedily(rates, ring, deadline);
  RingSearch search(rates, ring);
  search.run(true, deadline - (deadline - Clock::now()) / 3);
  search.run(false, deadline);
  ring = search.best();
  std::rotate(ring.begin(), std::find(ring.begin(), ring.end(), 0), ring.end());
  return ring;
}

}  // namespace ferrule
