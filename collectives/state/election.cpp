#include "collectives/state/election.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "collectives/state/download_plan.h"

namespace ferrule {
namespace {

/// Peers whose claims have the same key vote for one another.
auto key_of(const Claim& claim) {
  return std::tuple(claim.effective_standing(), claim.revision, claim.layout_digest, claim.sample,
                    claim.hash);
}

/// The members are compared in the order in which they stand here, and the first that differs
/// decides. docs/state.md promises that order to users.
struct Strength {
  bool electable;
  /// Before the revision, so that no checkpoint that a joiner brings overwrites a live state.
  Standing standing;
  /// Before the votes, so that a step that only a few have finished is not undone.
  std::uint64_t revision;
  int votes;

  // NOLINTNEXTLINE(modernize-use-nullptr): a false alarm
  auto operator<=>(const Strength&) const = default;
};

/// The peers that have put off hashing, and whose hashes can change the decision. A hash only ever
/// matters for whether a state equals that of a favourite, which is a peer that nobody beats before
/// the votes are counted. So without these peers, the samples decide exactly as the hashes would.
std::vector<int> find_missing_hashes(std::span<const Claim> claims) {
  const auto before_votes = [](const Claim& claim) {
    return Strength{claim.electable(), claim.effective_standing(), claim.revision, 0};
  };
  Strength best{};
  for (const Claim& claim : claims) best = std::max(best, before_votes(claim));
  if (!best.electable) return {};

  struct Lookalikes {
    int count = 0;
    bool has_favourite = false;
  };
  std::map<std::pair<std::uint64_t, std::uint64_t>, Lookalikes> by_sample;
  for (const Claim& claim : claims) {
    if (claim.valid == 0) continue;
    Lookalikes& alike = by_sample[{claim.layout_digest, claim.sample}];
    ++alike.count;
    alike.has_favourite = alike.has_favourite || before_votes(claim) == best;
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    const Claim& claim = claims[rank];
    if (claim.valid == 0 || claim.unhashed == 0) continue;
    const Lookalikes& alike = by_sample[{claim.layout_digest, claim.sample}];
    if (alike.count > 1 && alike.has_favourite) ranks.push_back(rank);
  }
  return ranks;
}

/// The rank of the winner, or -1. It may read nothing but the claims, or peers would elect
/// different winners.
int elect(std::span<const Claim> claims) {
  std::map<decltype(key_of({})), int> votes;
  for (const Claim& claim : claims) votes[key_of(claim)] += claim.electable();
  const auto strength = [&](const Claim& claim) {
    return Strength{claim.electable(), claim.effective_standing(), claim.revision,
                    votes[key_of(claim)]};
  };
  // The first of equals wins, which is the one that has been a member longest.
  const auto best = std::max_element(
      claims.begin(), claims.end(),
      [&](const Claim& one, const Claim& other) { return strength(one) < strength(other); });
  return best->electable() ? static_cast<int>(best - claims.begin()) : -1;
}

/// Whether that cause keeps a peer that needs the winner's state from getting it.
bool applies(Refusal::Cause cause, const Claim& claim, const Claim& winner, bool out_of_time) {
  switch (cause) {
    case Refusal::Cause::layout:
      return claim.layout_digest != winner.layout_digest;
    case Refusal::Cause::send_only:
      return claim.strategy == SyncStrategy::send_only;
    case Refusal::Cause::gave_up:
      return claim.gave_up != 0;
    case Refusal::Cause::timeout:
      return out_of_time;
  }
  return false;
}

/// A round deals with one cause. The timeout comes last, since it applies to every peer that still
/// needs the state, and would hide the more exact causes.
Refusal find_refusal(std::span<const Claim> claims, const Claim& winner) {
  const bool out_of_time = std::any_of(claims.begin(), claims.end(),
                                       [](const Claim& claim) { return claim.out_of_time != 0; });
  using enum Refusal::Cause;
  for (const Refusal::Cause cause : {layout, send_only, gave_up, timeout}) {
    Refusal refusal{cause};
    for (int rank = 0; rank < std::ssize(claims); ++rank) {
      const Claim& claim = claims[rank];
      if (is_current(claim, winner) || !applies(cause, claim, winner, out_of_time)) continue;
      refusal.ranks.push_back(rank);
      // A member that passes other tensors has made a mistake, and is not new.
      const bool may_leave =
          cause == layout ? claim.standing == Standing::joiner : is_new_to(claim, winner);
      refusal.fails_for_all =
          refusal.fails_for_all || !may_leave || winner.standing == Standing::joiner;
    }
    if (!refusal.ranks.empty()) return refusal;
  }
  return {};
}

}  // namespace

bool is_current(const Claim& claim, const Claim& winner) {
  return claim.valid != 0 && claim.layout_digest == winner.layout_digest &&
         claim.sample == winner.sample && claim.hash == winner.hash &&
         (claim.has_own_tensors == 0 || claim.effective_standing() >= winner.effective_standing());
}

bool is_new_to(const Claim& claim, const Claim& winner) {
  return claim.standing == Standing::joiner || claim.standing < winner.standing;
}

Decision decide(std::span<const Claim> claims, const SyncNetwork& network) {
  if (auto ranks = find_missing_hashes(claims); !ranks.empty()) {
    return {.must_hash = std::move(ranks)};
  }
  Decision decision{elect(claims)};
  if (decision.winner < 0) return decision;
  decision.refusal = find_refusal(claims, claims[decision.winner]);
  if (decision.refusal.ranks.empty()) {
    decision.downloads = plan_downloads(claims, claims[decision.winner], network);
  }
  return decision;
}

}  // namespace ferrule
