#include "collectives/runtime/link_target.h"

#include <algorithm>
#include <array>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Where the direct route is known to fail at times, the others wait no longer than this.
constexpr Duration short_head_start = std::chrono::milliseconds(500);

constexpr std::size_t max_relays = 4;
constexpr std::size_t max_relayed_streams = 8;
/// What a relay with the usual limit of 1,024 descriptors can take.
constexpr std::size_t usual_relay_capacity = 256;

/// So few that one relay can serve all such pairs, and no link's growth leaves another without
/// room.
std::size_t relayed_streams(const Epoch& epoch, int one, int other) {
  std::size_t links = epoch.channels();
  for (const int end : {one, other}) {
    std::size_t out_of_reach = 0;
    for (int rank = 0; rank < std::ssize(epoch.members); ++rank) {
      out_of_reach += epoch.can_dial(end, rank) || epoch.can_dial(rank, end) ? 0 : 1;
    }
    links *= std::max<std::size_t>(out_of_reach, 1);
  }
  return std::clamp<std::size_t>(usual_relay_capacity / links, 1, max_relayed_streams);
}

Route through(const Epoch& epoch, int relay, int other) {
  const Member& middle = epoch.members[relay];
  return {middle.address, with_check({.kind = FrameKind::relay,
                                      .call = epoch.id,
                                      .digest = middle.id,
                                      .tag = static_cast<std::uint32_t>(other)})};
}

}  // namespace

Address local_address_of(PeerId peer) {
  return Address::abstract(fmt::format("ferrule-{:016x}", peer));
}

std::string address_seen_from_here(const std::string& address, bool beside_master,
                                   const Address& master) {
  const auto announced = Endpoint::parse(address, 0);
  return beside_master && announced ? master.with_port(announced->port).text() : address;
}

EpochPtr as_seen_from_here(const EpochPtr& epoch, const Address& master) {
  if (!epoch->master_relays && std::none_of(epoch->members.begin(), epoch->members.end(),
                                            std::mem_fn(&Member::beside_master))) {
    return epoch;
  }
  auto seen = std::make_shared<Epoch>(*epoch);
  for (Member& member : seen->members) {
    member.address = address_seen_from_here(member.address, member.beside_master, master);
  }
  seen->master_address = master.text();
  return seen;
}

Route route_along(const Epoch& epoch, const Way& way, int other) {
  if (!way.is_relayed()) return {epoch.members[other].address};
  if (way.relay == Way::through_master) return meeting_at(epoch.master_address, epoch.id, 0);
  if (epoch.can_dial(way.relay, other)) return through(epoch, way.relay, other);
  return meeting_at(epoch.members[way.relay].address, epoch.id, epoch.members[way.relay].id);
}

LinkTarget link_target(const Epoch& epoch, int self, int other, std::uint32_t channel,
                       bool was_relayed) {
  const Member& ours = epoch.members[self];
  const Member& theirs = epoch.members[other];
  const Way way = epoch.way_between(self, other);
  LinkTarget target{
      .rank = other,
      .we_dial = way.dialler == self,
      .opens_at_once = way.is_bypass && way.dialler == self,
      .routes = {.direct = route_along(epoch, way, other), .head_start = ours.timeout() / 4},
      .hello = {.kind = FrameKind::peer_hello,
                .call = epoch.id,
                .digest = theirs.id,
                .wave = channel,
                .tag = static_cast<std::uint32_t>(self)},
      .timeout = std::min(ours.timeout(), theirs.timeout()),
      .allows_clear_data = ours.allows_clear_data && theirs.allows_clear_data,
      .checksums = ours.checksums || theirs.checksums,
      .streams = std::max(ours.streams, theirs.streams)};
  Routes& routes = target.routes;
  target.knocks_by_master = !target.we_dial && !epoch.can_dial(self, other);
  if (way.is_relayed()) {
    target.affordable_streams = relayed_streams(epoch, self, other);
    return target;
  }
  if (epoch.between_sites.bytes_per_second >= least_rate_for_sprinters)
    target.sprinters = sprinters_per_reactor / (epoch.members.size() - 1);
  if (ours.shared_memory && theirs.shared_memory && ours.host == theirs.host) {
    target.local_address = local_address_of(theirs.id);
  }
  if (!ours.backup_address.empty()) routes.backup = theirs.backup_address;
  if (routes.backup.empty()) {
    for (const int relay : epoch.third_parties(std::array{self, other}, max_relays)) {
      if (!epoch.can_dial(self, relay) || !epoch.can_dial(relay, other)) continue;
      routes.relayed.push_back(through(epoch, relay, other));
    }
  }
  if (was_relayed || !routes.backup.empty())
    routes.head_start = std::min(routes.head_start, short_head_start);
  return target;
}

}  // namespace ferrule
