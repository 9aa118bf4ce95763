#include "collectives/calls/epoch_hierarchy.h"

namespace ferrule {
namespace {

Distance distance_of(const Level& level) { return {level.round_trip_us, level.bytes_per_second}; }

}  // namespace

Hierarchy hierarchy_of(const Epoch& epoch) {
  std::vector<Hierarchy::Position> positions;
  positions.reserve(epoch.members.size());
  for (const Member& member : epoch.members) {
    positions.push_back({member.site_number, member.host, !member.needs_relay});
  }
  return {positions, epoch.ring(), distance_of(epoch.within_sites),
          distance_of(epoch.between_sites)};
}

}  // namespace ferrule
