// The plans of one epoch. Trainers repeat their calls, so each is made once.
#pragma once

#include <unordered_map>
#include <vector>

#include "collectives/calls/collective_call.h"

namespace ferrule {

/// What the verdict that began that epoch keeps, as a schedule takes it.
std::vector<FinishedPart> finished_parts(const Resumption& resumption, const Epoch& epoch);

class Planner {
 public:
  /// The epoch must outlive it.
  Planner(const Epoch& epoch, int rank, Budget budget);

  /// The call must have been prepared for this epoch.
  std::shared_ptr<const Plan> plan_for(const CollectiveCall& call);

 private:
  [[nodiscard]] std::shared_ptr<const Plan> make_plan(const CollectiveCall& call,
                                                      const Layout& layout,
                                                      std::span<const FinishedPart> finished) const;

  const Epoch& epoch_;
  int rank_;
  Budget budget_;
  Reach reach_;
  std::vector<int> ring_;
  std::unordered_map<std::uint64_t, std::shared_ptr<const Plan>> plans_;
  std::size_t cached_nodes_ = 0;
};

}  // namespace ferrule
