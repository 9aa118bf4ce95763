// Compares what the peers report of each step, and counts the calls.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "tests/soak/soak.h"

namespace ferrule::soak {

/// The survivors of a step are the members of the next. Each of them reported the step before it
/// took part in the next, and all reports share one pipe, so the first report of a step completes
/// those of the one before. Other peers may differ: one can commit a small call and then die.
class Audit {
 public:
  /// Throws if survivors disagree.
  void add(std::uint64_t peer, const Step& step) {
    if (step.number > latest_.number) {
      if (latest_.number > 0) close_step(step);
      reports_.clear();
    }
    if (step.number < latest_.number) return;
    latest_ = step;
    reports_[peer] = step;
  }

  [[nodiscard]] std::uint64_t steps() const { return latest_.number; }
  [[nodiscard]] bool is_member(std::uint64_t peer) const { return includes(latest_, peer); }

  [[nodiscard]] const Coverage& seen() const { return seen_; }

  void print() const {
    fmt::print("{:<26}{:>9}{:>9}{:>9}\n", fmt::format("calls in {} steps", steps()), "committed",
               "retried", "failed");
    for (std::size_t kind = 0; kind < tallies_.size(); ++kind) {
      const Tally& tally = tallies_[kind];
      fmt::print("  {:<24}{:>9}{:>9}{:>9}\n", call_names[kind], tally.committed, tally.retried,
                 tally.failed);
    }
    fmt::print("  {:<24}{:>18}\n", "of all those, resumed", resumed_);
  }

 private:
  struct Tally {
    std::uint64_t committed = 0;
    std::uint64_t retried = 0;
    std::uint64_t failed = 0;
  };

  static bool includes(const Step& step, std::uint64_t peer) {
    return peer != 0 && std::count(step.members.begin(), step.members.end(), peer) > 0;
  }

  void close_step(const Step& next) {
    std::erase_if(reports_, [&](const auto& entry) { return !includes(next, entry.first); });
    require(next.number == latest_.number + 1 && !reports_.empty(), "no survivor reported it");
    const Step& first = reports_.begin()->second;
    std::uint32_t survivors = 0;
    for (std::size_t rank = 0; rank < max_group_size; ++rank) {
      if (!includes(next, first.members[rank])) continue;
      require(reports_.contains(first.members[rank]), "a survivor skipped it");
      survivors |= 1U << rank;
    }
    std::map<std::size_t, const Round*> by_color;
    for (const auto& [peer, step] : reports_) {
      require(step.members == first.members, "survivors began it with different members");
      compare(first.round, step.round);
      for (const Outcome& outcome : step.round.outcomes) {
        require((outcome.lost_partners & survivors) == 0, "a message between survivors was lost");
      }
      if (step.split_round.calls == 0) continue;
      compare(*by_color.emplace(step.color, &step.split_round).first->second, step.split_round);
    }
    count(first.round);
    for (const auto& [color, round] : by_color) count(*round);
    seen_.note(Feature::split, by_color.size());
  }

  void compare(const Round& ours, const Round& theirs) const {
    for (std::size_t index = 0; index < max_calls_in_flight; ++index) {
      const Outcome& one = ours.outcomes[index];
      const Outcome& other = theirs.outcomes[index];
      const bool alike = one.kind == CallKind::split
                             ? one.error == other.error
                             : one.contributors == other.contributors &&
                                   one.digest == other.digest && one.ranges == other.ranges;
      if (one.kind == other.kind && alike) continue;
      require(false, fmt::format("survivors disagree on call {}: {}, and {}", index, describe(one),
                                 describe(other)));
    }
  }

  static std::string describe(const Outcome& outcome) {
    return fmt::format("{} with error {}, contributors {:#b} and digest {:x}",
                       name_of(outcome.kind), static_cast<int>(outcome.error), outcome.contributors,
                       outcome.digest ^ outcome.ranges);
  }

  void count(const Round& round) {
    for (const Outcome& outcome : std::span(round.outcomes).first(round.calls)) {
      Tally& tally = tallies_[static_cast<std::size_t>(outcome.kind)];
      ++(outcome.error == ErrorCode{} ? tally.committed : tally.failed);
      tally.retried += outcome.attempts > 1;
      if (outcome.digest != 0) seen_.note(Feature::quantized_call);
      if (outcome.ranges != 0) seen_.note(Feature::resumable_call);
      if (outcome.ranges != 0 && outcome.attempts > 1) ++resumed_;
    }
  }

  void require(bool condition, std::string_view fault) const {
    if (!condition) throw std::runtime_error(fmt::format("step {}: {}", latest_.number, fault));
  }

  Step latest_;
  Coverage seen_;
  std::uint64_t resumed_ = 0;
  std::map<std::uint64_t, Step> reports_;
  std::array<Tally, call_names.size()> tallies_{};
};

}  // namespace ferrule::soak
