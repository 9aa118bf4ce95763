#include "collectives/calls/epoch_hierarchy.h"

#include <algorithm>
#include <map>

namespace ferrule {
namespace {

/// By zone, whether its members can connect to all the others without a relay. A relay that an
/// inquiry has chosen does not count: it comes about while the members stay, and a call that
/// resumes must then keep its schedule.
std::map<std::uint32_t, bool> open_zones(const Epoch& epoch) {
  std::map<std::uint32_t, int> one_rank_of;
  for (int rank = 0; rank < std::ssize(epoch.members); ++rank) {
    one_rank_of.emplace(epoch.members[rank].zone, rank);
  }
  std::map<std::uint32_t, bool> is_open;
  for (const auto& one : one_rank_of) {
    is_open[one.first] =
        std::all_of(one_rank_of.begin(), one_rank_of.end(), [&](const auto& other) {
          return one == other || epoch.can_dial(one.second, other.second) ||
                 epoch.can_dial(other.second, one.second);
        });
  }
  return is_open;
}

Distance distance_of(const Level& level) { return {level.round_trip_us, level.bytes_per_second}; }

}  // namespace

Hierarchy hierarchy_of(const Epoch& epoch) {
  const bool is_fixed = epoch.has_fixed_topology();
  const std::map<std::uint32_t, bool> is_open = open_zones(epoch);
  std::vector<Hierarchy::Position> positions;
  positions.reserve(epoch.members.size());
  for (const Member& member : epoch.members) {
    positions.push_back({member.site_number, member.host, is_fixed || is_open.at(member.zone)});
  }
  return {positions, epoch.ring(), distance_of(epoch.within_sites),
          distance_of(epoch.between_sites)};
}

}  // namespace ferrule
