// Gathers the rows of one group's survey into a problem for the solver, and keeps the answer.
#pragma once

#include <optional>

#include "master/control/messages.h"
#include "master/ring/ring_solver.h"

namespace ferrule {

struct RingProblem {
  std::uint64_t lineage = 0;
  std::uint64_t survey = 0;
  std::vector<PeerId> peers;  ///< By rank.
  RateMatrix rates;
};

class RingSurvey {
 public:
  explicit RingSurvey(std::vector<PeerId> ring) : ring_(std::move(ring)) {}

  void add(const Epoch& epoch, int rank, Survey row);
  /// Gives each problem out once, when all its rows are in.
  std::optional<RingProblem> take_problem();
  void on_solved(const RingProblem& problem, const std::vector<int>& ring);

  [[nodiscard]] std::uint64_t solved() const { return solved_; }
  [[nodiscard]] const std::vector<PeerId>& ring() const { return ring_; }

 private:
  std::uint64_t newest_ = 0;
  std::optional<RingProblem> problem_;
  std::size_t rows_due_ = 0;
  std::uint64_t solved_ = 0;
  std::vector<PeerId> ring_;
};

}  // namespace ferrule
