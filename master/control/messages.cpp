#include "master/control/messages.h"

#include <algorithm>
#include <functional>
#include <list>
#include <unordered_map>

#include "engine/base/diagnostics.h"

namespace ferrule {

int Epoch::rank_of(PeerId peer) const {
  const auto found = std::find_if(members.begin(), members.end(),
                                  [&](const Member& member) { return member.id == peer; });
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

std::string Epoch::describe(int rank) const {
  return fmt::format("rank {} ({})", rank, members[rank].name);
}

std::vector<int> Epoch::ring() const {
  std::list<int> order;
  std::unordered_map<std::uint64_t, std::list<int>::iterator> last_of_host;
  std::unordered_map<std::uint32_t, std::list<int>::iterator> last_of_site;
  std::unordered_map<PeerId, int> unplaced;
  for (int rank = 0; rank < std::ssize(members); ++rank) unplaced.emplace(members[rank].id, rank);

  for (const PeerId peer : measured_ring) {
    const auto entry = unplaced.extract(peer);
    if (!entry) continue;
    const Member& member = members[entry.mapped()];
    last_of_host[member.host] = last_of_site[member.site_number] =
        order.insert(order.end(), entry.mapped());
  }
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    const Member& member = members[rank];
    if (!unplaced.contains(member.id)) continue;
    const auto host = last_of_host.find(member.host);
    const auto site = last_of_site.find(member.site_number);
    const auto place = order.insert(host != last_of_host.end()   ? std::next(host->second)
                                    : site != last_of_site.end() ? std::next(site->second)
                                                                 : order.end(),
                                    rank);
    if (site == last_of_site.end() || std::next(site->second) == place)
      last_of_site[member.site_number] = place;
    last_of_host[member.host] = place;
  }
  return {order.begin(), order.end()};
}

std::size_t Epoch::max_in_flight_bytes() const {
  std::uint64_t least = UINT64_MAX;
  for (const Member& member : members) least = std::min(least, member.max_in_flight_bytes);
  return std::max<std::uint64_t>(least, 1 << 20);
}

std::uint32_t Epoch::channels() const {
  std::uint32_t fewest = max_reactors;
  for (const Member& member : members) fewest = std::min(fewest, member.reactors);
  return fewest;
}

std::uint32_t Epoch::sites() const {
  std::uint32_t last = 0;
  for (const Member& member : members) last = std::max(last, member.site_number);
  return last + 1;
}

bool Epoch::has_fixed_topology() const {
  return std::any_of(members.begin(), members.end(), std::mem_fn(&Member::fixed_topology));
}

bool Epoch::can_dial(int from, int to) const {
  return zones.empty() || zones[members[from].zone].class_to(members[to].zone) != 0;
}

Way Epoch::planned_way(int one, int other) const {
  const auto [lower, higher] = std::minmax(one, other);
  const Member& first = members[lower];
  const Member& second = members[higher];
  const bool share_memory =
      first.shared_memory && second.shared_memory && first.host == second.host;
  if (share_memory || can_dial(lower, higher)) return {lower, higher};
  if (can_dial(higher, lower)) return {higher, lower};

  Way way{lower, higher, master_relays ? Way::through_master : Way::direct};
  int least_class = 256;
  // Each pair begins elsewhere, so that members that are equally near share the work.
  for (std::size_t step = 0; step < members.size(); ++step) {
    const std::size_t rank = (lower + higher + step) % members.size();
    const std::uint32_t zone = members[rank].zone;
    const auto [nearer, farther] =
        std::minmax({zones[first.zone].class_to(zone), zones[second.zone].class_to(zone)});
    if (nearer == 0 || farther >= least_class) continue;
    least_class = farther;
    way.relay = static_cast<int>(rank);
  }
  return way;
}

Way Epoch::way_between(int one, int other) const {
  for (const Bypass& bypass : bypasses) {
    if (!bypass.joins(members[one].id, members[other].id)) continue;
    if (bypass.through_master && !master_relays) break;
    const int relay = bypass.through_master ? Way::through_master : rank_of(bypass.relay);
    return bypass.dialler == members[one].id ? Way{one, other, relay, true}
                                             : Way{other, one, relay, true};
  }
  Way way = planned_way(one, other);
  // If the relay itself needs the master to reach an end, it is of no use to that end.
  const auto leads_around_relay = [&](const Bypass& bypass) {
    const PeerId relay = members[way.relay].id;
    return bypass.through_master &&
           (bypass.joins(relay, members[one].id) || bypass.joins(relay, members[other].id));
  };
  if (master_relays && way.relay >= 0 &&
      std::any_of(bypasses.begin(), bypasses.end(), leads_around_relay)) {
    way.relay = Way::through_master;
  }
  return way;
}

std::vector<int> Epoch::third_parties(std::span<const int> parties, std::size_t count) const {
  std::vector<int> taken(parties.begin(), parties.end());
  const std::size_t first = (id >> 1) % members.size() + taken.front() + taken.back();
  const auto take = [&](auto trait) {
    for (std::size_t step = 0; step < members.size(); ++step) {
      if (taken.size() == parties.size() + count) return;
      const std::size_t rank = (first + step) % members.size();
      const auto is_alike = [&](int other) {
        return members[other].*trait == members[rank].*trait;
      };
      if (std::none_of(taken.begin(), taken.end(), is_alike)) {
        taken.push_back(static_cast<int>(rank));
      }
    }
  };
  take(&Member::site_number);
  take(&Member::machine);
  take(&Member::host);
  take(&Member::id);
  return {taken.begin() + std::ssize(parties), taken.end()};
}

bool Edition::is_valid() const {
  return sequence < sequence_limit && roots.size() <= max_shards &&
         roots.empty() == (sequence == 0) && std::ranges::count(roots, Root{0}) == 0;
}

std::string feed_of(PeerId member) { return fmt::format("feed of {:016x}", member); }

bool is_valid_name(std::string_view name) {
  return name.size() <= max_name_bytes && printable(name) == name;
}

}  // namespace ferrule
