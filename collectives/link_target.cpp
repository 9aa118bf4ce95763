#include "collectives/link_target.h"

#include <algorithm>

#include "engine/diagnostics.h"

namespace ferrule {
namespace {

/// Where the direct route is known to fail at times, the others wait no longer than this.
constexpr Duration short_head_start = std::chrono::milliseconds(500);

/// Through the ranks beside the two ends.
std::vector<Route> detours_between(const Epoch& epoch, int self, int other) {
  const int peers = static_cast<int>(epoch.members.size());
  std::vector<int> tried{self, other};
  std::vector<Route> detours;
  for (const int near : {other - 1, self + 1, other + 1, self - 1}) {
    const int rank = (near + peers) % peers;
    if (std::find(tried.begin(), tried.end(), rank) != tried.end()) continue;
    tried.push_back(rank);
    const Member& middle = epoch.members[rank];
    detours.push_back({middle.address, with_check({.kind = FrameKind::detour,
                                                   .call = epoch.id,
                                                   .digest = middle.id,
                                                   .tag = static_cast<std::uint32_t>(other)})});
  }
  return detours;
}

}  // namespace

Address local_address_of(PeerId peer) {
  return Address::abstract(fmt::format("ferrule-{:016x}", peer));
}

LinkTarget link_target(const Epoch& epoch, int self, int other, std::uint32_t lane,
                       bool was_detoured) {
  const Member& ours = epoch.members[self];
  const Member& theirs = epoch.members[other];
  LinkTarget target{.rank = other,
                    .we_dial = self < other,
                    .routes = {.direct = theirs.address, .head_start = ours.timeout() / 4},
                    .hello = {.kind = FrameKind::peer_hello,
                              .call = epoch.id,
                              .digest = theirs.id,
                              .wave = lane,
                              .tag = static_cast<std::uint32_t>(self)},
                    .allows_clear_data = ours.allows_clear_data && theirs.allows_clear_data,
                    .checksums = ours.checksums || theirs.checksums,
                    .streams = std::max(ours.streams, theirs.streams)};
  if (ours.shared_memory && theirs.shared_memory && ours.host == theirs.host) {
    target.local_address = local_address_of(theirs.id);
  }
  Routes& routes = target.routes;
  if (!ours.backup_address.empty()) routes.backup = theirs.backup_address;
  if (routes.backup.empty()) routes.detours = detours_between(epoch, self, other);
  if (was_detoured || !routes.backup.empty())
    routes.head_start = std::min(routes.head_start, short_head_start);
  return target;
}

}  // namespace ferrule
