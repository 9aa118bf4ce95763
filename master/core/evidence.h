// What the link checks of one inquiry prove. Pure functions of who could reach whom.
//
// Members that can all reach one another, directly or through others, are a *circle*. Whatever is
// wrong with one peer or one host, all the healthy members are in one circle. So a circle that
// spans two hosts holds every healthy member, and whoever is outside it is at fault.
//
// Containers are hosts of their own, but share their machine's network. So they count as one host
// against a peer on another machine.
#pragma once

#include <bitset>
#include <optional>
#include <vector>

#include "master/control/messages.h"

namespace ferrule {

/// Whether one of the ways has a relay whose host they all lead to or through. That host may then
/// be at fault, and the failures prove nothing against the other ends.
[[nodiscard]] bool one_relay_explains(const Epoch& epoch, std::span<const Way> failed);

class Evidence {
 public:
  /// `findings[i]` are those of `ranks[i]`. The ranks in all other arguments are among `ranks`.
  Evidence(const Epoch& epoch, std::vector<std::uint32_t> ranks,
           const std::vector<Findings>& findings);

  [[nodiscard]] bool covers(int rank) const { return index_of(rank) < ranks_.size(); }
  /// Whether every hop of the way passed its check. A relay that was not checked has not.
  [[nodiscard]] bool passed(const Way& way) const;
  [[nodiscard]] bool in_one_circle(int one, int other) const {
    return circles_[index_of(one)] == circles_[index_of(other)];
  }
  /// The circle of that member, if it is proven to be at fault for that way. Otherwise nobody.
  [[nodiscard]] std::vector<int> culprits_around(int rank, const Way& broken) const;
  /// The simplest way between the two that passed. `lower` is the lower rank.
  [[nodiscard]] std::optional<Way> way_between(int lower, int higher) const;

 private:
  /// By index into `ranks_`.
  using Circle = std::bitset<max_inquiry_peers>;

  [[nodiscard]] std::size_t index_of(int rank) const;
  [[nodiscard]] bool reaches(int from, int to) const;
  [[nodiscard]] std::vector<int> ranks_in(Circle circle) const;
  [[nodiscard]] std::size_t count_in(Circle circle, std::uint64_t Member::*place) const;
  [[nodiscard]] bool has_own_link(Circle circle) const;
  [[nodiscard]] bool hinges_on_outsiders(Circle sound, Circle suspect) const;
  [[nodiscard]] bool proves_fault(Circle sound, Circle suspect) const;

  const Epoch& epoch_;
  std::vector<std::uint32_t> ranks_;
  std::vector<Circle> reached_;  // By each member's own checks.
  std::vector<Circle> circles_;  // Of each member.
};

}  // namespace ferrule
