#include "master/ring/ring_survey.h"

#include <utility>

namespace ferrule {

void RingSurvey::add(const Epoch& epoch, int rank, Survey row) {
  const std::size_t peers = epoch.members.size();
  if (row.roster != epoch.roster || row.bytes_per_second.size() != peers) return;
  if (row.id > newest_) {
    newest_ = row.id;
    rows_due_ = peers;
    problem_ = {epoch.lineage, row.id, {}, RateMatrix(peers)};
    for (const Member& member : epoch.members) problem_->peers.push_back(member.id);
  }
  if (!problem_ || row.id != newest_ || problem_->peers.size() != peers ||
      !problem_->rates[rank].empty())
    return;
  problem_->rates[rank] = std::move(row.bytes_per_second);
  --rows_due_;
}

std::optional<RingProblem> RingSurvey::take_problem() {
  return rows_due_ > 0 ? std::nullopt : std::exchange(problem_, std::nullopt);
}

void RingSurvey::on_solved(const RingProblem& problem, const std::vector<int>& ring) {
  solved_ = problem.survey;
  ring_.clear();
  for (const int rank : ring) ring_.push_back(problem.peers[rank]);
}

}  // namespace ferrule
