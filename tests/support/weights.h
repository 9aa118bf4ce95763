// A state for publishers and subscribers, whose values are a function of its version.
#pragma once

#include <numeric>

#include "tests/support/cluster.h"

namespace ferrule::test {

inline constexpr UpdateOptions patiently{.timeout = 60s};

struct Weights {
  explicit Weights(std::uint32_t version = 0, std::size_t count = 1'000'003)
      : matrix(count),
        bias(5),
        state(SharedState::create({{"matrix", borrow_mut(matrix)}, {"bias", borrow_mut(bias)}})
                  .value()) {
    become(version);
  }

  /// Every value changes, and the revision is the version.
  void become(std::uint32_t version) {
    std::iota(matrix.begin(), matrix.end(), version * 2'654'435'761U);
    std::fill(bias.begin(), bias.end(), version);
    state.set_revision(version);
  }

  /// Changes one value in a hundred, and raises the revision.
  void nudge() {
    state.set_revision(state.revision() + 1);
    for (std::size_t at = state.revision() % 100; at < matrix.size(); at += 100) ++matrix[at];
  }

  [[nodiscard]] bool equals(const Weights& other) const {
    return matrix == other.matrix && bias == other.bias;
  }
  [[nodiscard]] bool is(std::uint32_t version) const {
    return equals(Weights(version, matrix.size()));
  }
  [[nodiscard]] std::size_t bytes() const { return 4 * (matrix.size() + bias.size()); }

  std::vector<std::uint32_t> matrix;
  std::vector<std::uint32_t> bias;
  SharedState state;
};

inline TopicOptions topic_of(const Cluster& cluster) {
  return {.master = cluster.options.master,
          .topic = "weights",
          .connect_timeout = 30s,
          .secret = cluster.options.secret};
}

inline void update_to(Subscriber& subscriber, Weights& weights, std::uint64_t revision) {
  do {
    ASSERT_TRUE(subscriber.update(weights.state, patiently).value());
  } while (weights.state.revision() != revision);
}

}  // namespace ferrule::test
