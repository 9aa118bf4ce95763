#include "collectives/runtime/link_table.h"

#include <sys/resource.h>

#include <algorithm>

namespace ferrule {
namespace {

/// For each of that many links, so that they leave the application half of its descriptors.
std::size_t streams_within_limit(std::size_t links) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::clamp<std::size_t>(files.rlim_cur / (2 * links), 2, max_streams);
}

/// The address of a peer beside its master is not the one that the verdict names.
bool has_moved(const Member& before, const Member& after) {
  return !before.beside_master && before.address != after.address;
}

}  // namespace

LinkTable::LinkTable(Reactor& reactor, SlotPool& slots, std::uint32_t channel, ZeroCopy zero_copy,
                     SecretPtr secret, LinkHandler& handler, SendKnock send_knock)
    : reactor_(reactor),
      slots_(slots),
      channel_(channel),
      zero_copy_(zero_copy),
      secret_(std::move(secret)),
      handler_(handler),
      send_knock_(std::move(send_knock)) {}

void LinkTable::begin_epoch(EpochPtr epoch, int rank, std::uint32_t channels) {
  std::map<int, Link> kept = std::exchange(links_, {});
  while (!kept.empty()) {
    auto entry = kept.extract(kept.begin());
    entry.key() = epoch->rank_of(epoch_->members[entry.key()].id);
    links_.insert(std::move(entry));
  }
  epoch_ = std::move(epoch);
  rank_ = rank;
  affordable_streams_ = streams_within_limit(epoch_->members.size() * channels);
  for (auto& [other, link] : links_) link.carry_over(target_for(other));
  // The other end of a bypass may be unable to knock.
  for (const Bypass& bypass : epoch_->bypasses) {
    const int listener =
        bypass.dialler == epoch_->members[rank].id ? epoch_->rank_of(bypass.listener) : -1;
    if (listener >= 0 && listener != rank) to(listener).open();
  }
}

void LinkTable::end_epoch(const Epoch& next) {
  relayed_before_.clear();
  const int self = next.rank_of(epoch_->members[rank_].id);
  for (auto entry = links_.begin(); entry != links_.end();) {
    Link& link = entry->second;
    const PeerId peer = epoch_->members[entry->first].id;
    if (link.relayed()) relayed_before_.insert(peer);
    const int rank = next.rank_of(peer);
    if (rank < 0) link.forsake();
    const Way way = rank < 0 ? Way{} : next.way_between(self, rank);
    const bool is_kept = rank >= 0 && channel_ < next.channels() && !way.is_relayed() &&
                         !has_moved(epoch_->members[rank_], next.members[self]) &&
                         !has_moved(epoch_->members[entry->first], next.members[rank]) &&
                         link.we_dial() == (way.dialler == self) && link.suspend();
    entry = is_kept ? std::next(entry) : links_.erase(entry);
  }
}

LinkTarget LinkTable::target_for(int rank) const {
  LinkTarget target = link_target(*epoch_, rank_, rank, channel_,
                                  relayed_before_.contains(epoch_->members[rank].id));
  target.zero_copy = zero_copy_;
  target.affordable_streams = std::min(target.affordable_streams, affordable_streams_);
  target.routes.secret = secret_;
  target.routes.knock = [this, rank](PeerId relay, std::uint32_t ticket) {
    send_knock_({epoch_->id, static_cast<std::uint32_t>(rank), channel_, ticket, relay});
  };
  return target;
}

Link& LinkTable::to(int rank) {
  if (const auto found = links_.find(rank); found != links_.end()) return found->second;
  return links_.try_emplace(rank, reactor_, slots_, target_for(rank), handler_).first->second;
}

void LinkTable::accept(Greeting greeting) {
  const auto rank = static_cast<int>(greeting.hello.tag);
  to(rank).accept(std::move(greeting));
}

void LinkTable::check_alive(int patience, Duration interval) {
  for (auto& [rank, link] : links_) link.check_alive(patience, interval);
}

bool LinkTable::has_unproven_link() const {
  return std::any_of(links_.begin(), links_.end(),
                     [](const auto& entry) { return entry.second.unproven(); });
}

bool LinkTable::is_relayed(int rank) const {
  const auto found = links_.find(rank);
  return found != links_.end() && found->second.relayed();
}

std::size_t LinkTable::most_bytes_on_the_way() const {
  std::size_t most = 0;
  for (const auto& [rank, link] : links_) most = std::max(most, link.bytes_on_the_way());
  return most;
}

}  // namespace ferrule
