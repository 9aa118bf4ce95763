// One channel's links to the other members, by their ranks in the current epoch. A link opens on
// first use, and stays open for as long as it works and both its ends are members.
#pragma once

#include <map>
#include <set>

#include "collectives/runtime/link_target.h"

namespace ferrule {

class LinkTable {
 public:
  LinkTable(Reactor& reactor, SlotPool& slots, std::uint32_t channel, ZeroCopy zero_copy,
            SecretPtr secret, LinkHandler& handler, SendKnock send_knock);

  /// Every member has that many channels.
  void begin_epoch(EpochPtr epoch, int rank, std::uint32_t channels);
  /// Suspends the links that can serve in the next epoch, and closes the others. If this throws,
  /// `close_all` must follow.
  void end_epoch(const Epoch& next);
  void close_all() noexcept { links_.clear(); }

  Link& to(int rank);
  /// The hello's `tag` is the rank of another member.
  void accept(Greeting greeting);
  /// As `Link::check_alive`, for each link.
  void check_alive(int patience, Duration interval);

  [[nodiscard]] const std::map<int, Link>& by_rank() const { return links_; }
  [[nodiscard]] bool has_unproven_link() const;
  [[nodiscard]] bool is_relayed(int rank) const;
  /// The largest `Link::bytes_on_the_way`.
  [[nodiscard]] std::size_t most_bytes_on_the_way() const;

 private:
  [[nodiscard]] LinkTarget target_for(int rank) const;

  Reactor& reactor_;
  SlotPool& slots_;
  std::uint32_t channel_;
  ZeroCopy zero_copy_;
  SecretPtr secret_;
  LinkHandler& handler_;
  SendKnock send_knock_;
  EpochPtr epoch_;
  int rank_ = 0;
  std::size_t affordable_streams_ = 0;
  std::set<PeerId> relayed_before_;  // Their next links try a relay sooner.
  std::map<int, Link> links_;
};

}  // namespace ferrule
