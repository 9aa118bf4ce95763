#include "master/core/evidence.h"

#include <algorithm>
#include <set>

namespace ferrule {

bool one_relay_explains(const Epoch& epoch, std::span<const Way> failed) {
  return std::any_of(failed.begin(), failed.end(), [&](const Way& relayed) {
    if (relayed.relay < 0) return false;
    const Member& relay = epoch.members[relayed.relay];
    const bool shares_machine = relay.machine == epoch.members[relayed.dialler].machine ||
                                relay.machine == epoch.members[relayed.listener].machine;
    const auto place = shares_machine ? &Member::host : &Member::machine;
    const auto is_there = [&](int rank) {
      return rank >= 0 && epoch.members[rank].*place == relay.*place;
    };
    return std::all_of(failed.begin(), failed.end(), [&](const Way& way) {
      return is_there(way.dialler) || is_there(way.listener) || is_there(way.relay);
    });
  });
}

Evidence::Evidence(const Epoch& epoch, std::vector<std::uint32_t> ranks,
                   const std::vector<Findings>& findings)
    : epoch_(epoch), ranks_(std::move(ranks)), reached_(ranks_.size()), circles_(ranks_.size()) {
  const std::size_t count = ranks_.size();
  for (std::size_t from = 0; from < count; ++from) {
    const std::vector<std::uint32_t>& passed = findings[from].passed;
    for (std::size_t to = 0; to < count; ++to) {
      reached_[from][to] = from == to || std::count(passed.begin(), passed.end(), ranks_[to]) > 0;
    }
  }
  // Where only one end can dial, its check speaks for both directions.
  for (std::size_t from = 0; from < count; ++from) {
    for (std::size_t to = 0; to < count; ++to) {
      const auto one = static_cast<int>(ranks_[from]);
      const auto other = static_cast<int>(ranks_[to]);
      if (!epoch.can_dial(one, other) && epoch.can_dial(other, one)) {
        reached_[from][to] = reached_[to][from];
      }
    }
  }
  std::vector<Circle> reachable = reached_;
  for (std::size_t middle = 0; middle < count; ++middle) {
    for (Circle& row : reachable) {
      if (row[middle]) row |= reachable[middle];
    }
  }
  for (std::size_t from = 0; from < count; ++from) {
    for (std::size_t to = 0; to < count; ++to) {
      circles_[from][to] = reachable[from][to] && reachable[to][from];
    }
  }
}

std::size_t Evidence::index_of(int rank) const {
  return std::find(ranks_.begin(), ranks_.end(), static_cast<std::uint32_t>(rank)) - ranks_.begin();
}

bool Evidence::reaches(int from, int to) const {
  return covers(from) && covers(to) && reached_[index_of(from)][index_of(to)];
}

bool Evidence::passed(const Way& way) const {
  const auto dials = [&](int from, int to) {
    return epoch_.can_dial(from, to) && reaches(from, to);
  };
  if (!way.is_relayed()) return dials(way.dialler, way.listener);
  // A pair that needs a relay has made its check through it.
  if (way.relay == epoch_.planned_way(way.dialler, way.listener).relay) {
    return reaches(way.dialler, way.listener);
  }
  return way.relay != Way::through_master && dials(way.dialler, way.relay) &&
         (epoch_.can_dial(way.relay, way.listener) ? reaches(way.relay, way.listener)
                                                   : dials(way.listener, way.relay));
}

std::optional<Way> Evidence::way_between(int lower, int higher) const {
  std::vector<Way> ways{epoch_.planned_way(lower, higher), {lower, higher}, {higher, lower}};
  for (const int relay : ranks_in(circles_[index_of(lower)])) {
    if (relay != lower && relay != higher) {
      ways.insert(ways.end(), {{lower, higher, relay}, {higher, lower, relay}});
    }
  }
  const auto way = std::find_if(ways.begin(), ways.end(), [&](const Way& w) { return passed(w); });
  return way == ways.end() ? std::nullopt : std::optional(*way);
}

std::vector<int> Evidence::ranks_in(Circle circle) const {
  std::vector<int> ranks;
  for (std::size_t index = 0; index < ranks_.size(); ++index) {
    if (circle[index]) ranks.push_back(static_cast<int>(ranks_[index]));
  }
  return ranks;
}

std::size_t Evidence::count_in(Circle circle, std::uint64_t Member::*place) const {
  std::set<std::uint64_t> places;
  for (const int rank : ranks_in(circle)) places.insert(epoch_.members[rank].*place);
  return places.size();
}

/// Whether the one circle shows that the other is at fault.
bool Evidence::proves_fault(Circle sound, Circle suspect) const {
  const bool on_one_machine = count_in(sound | suspect, &Member::machine) == 1;
  const auto hosts_in = [&](Circle circle) {
    return count_in(circle, on_one_machine ? &Member::host : &Member::machine);
  };
  if (hosts_in(sound) == 1) {
    // Peers that only reach each other say nothing for their host's network. But they do show
    // that a third peer of the same host has a fault of its own.
    return sound.count() > 1 && suspect.count() == 1 && hosts_in(sound | suspect) == 1;
  }
  if (hosts_in(suspect) == 1) return true;
  // The network is split, and the larger side goes on. A sample does not show which that is.
  return ranks_.size() == epoch_.members.size() &&
         std::pair(sound.count(), sound.to_ulong()) >
             std::pair(suspect.count(), suspect.to_ulong());
}

/// Whether its machines, if it has several, have reached each other without the master's relay.
bool Evidence::has_own_link(Circle circle) const {
  if (count_in(circle, &Member::machine) == 1) return true;
  for (const int one : ranks_in(circle)) {
    for (const int other : ranks_in(circle)) {
      if (epoch_.members[one].machine != epoch_.members[other].machine && reaches(one, other) &&
          epoch_.planned_way(one, other).relay != Way::through_master) {
        return true;
      }
    }
  }
  return false;
}

/// Whether all ways between the two circles pass through members that the checks put in neither.
bool Evidence::hinges_on_outsiders(Circle sound, Circle suspect) const {
  for (const int one : ranks_in(sound)) {
    for (const int other : ranks_in(suspect)) {
      const int relay = epoch_.planned_way(one, other).relay;
      if (relay < 0 || !covers(relay) || (sound | suspect)[index_of(relay)]) return false;
    }
  }
  return true;
}

std::vector<int> Evidence::culprits_around(int rank, const Way& broken) const {
  const Circle suspect = circles_[index_of(rank)];
  const bool proven = std::any_of(circles_.begin(), circles_.end(), [&](Circle other) {
    // Peers that meet only at the master show nothing about other ways, so theirs may be broken.
    return other != suspect && proves_fault(other, suspect) &&
           !hinges_on_outsiders(other, suspect) &&
           (broken.relay == Way::through_master || has_own_link(other));
  });
  std::vector<Way> failed;
  for (const int inside : ranks_in(suspect)) {
    for (const int outside : ranks_in(~suspect)) {
      failed.push_back(epoch_.planned_way(inside, outside));
    }
  }
  return proven && !one_relay_explains(epoch_, failed) ? ranks_in(suspect) : std::vector<int>{};
}

}  // namespace ferrule
