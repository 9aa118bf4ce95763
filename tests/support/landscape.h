// Epochs with sites and hosts, for tests that need no sockets.
#pragma once

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "master/control/messages.h"

namespace ferrule::test {

inline constexpr Level slow_wan{50'000, 25'000'000};
inline constexpr Level fast_wan{20'000, 1'250'000'000};

/// Numbers the sites from 0 in the order of their first ranks, as the master does.
inline void renumber_sites(Epoch& epoch) {
  std::map<std::uint32_t, std::uint32_t> numbers;
  for (Member& member : epoch.members) {
    member.site_number = numbers.emplace(member.site_number, numbers.size()).first->second;
  }
}

/// Sites of those sizes, whose ranks take turns, which is the worst order for a flat algorithm.
inline Epoch epoch_of_sites(const std::vector<int>& sizes, Level between, int ranks_per_host = 1) {
  Epoch epoch{.id = 1, .between_sites = between};
  for (int turn = 0; turn < *std::max_element(sizes.begin(), sizes.end()); ++turn) {
    for (std::uint32_t site = 0; site < sizes.size(); ++site) {
      if (turn >= sizes[site]) continue;
      epoch.members.push_back({.id = epoch.members.size() + 1,
                               .host = site * max_peers + turn / ranks_per_host,
                               .site_number = site});
    }
  }
  return epoch;
}

/// Puts those ranks behind routers of their own, so that they can dial only the other ranks.
inline void close_ports(Epoch& epoch, const std::vector<int>& ranks) {
  epoch.zones.assign(ranks.size() + 1, {std::string(ranks.size() + 1, '\0')});
  for (std::uint32_t zone = 0; zone < epoch.zones.size(); ++zone) {
    epoch.zones[zone].reach[0] = epoch.zones[zone].reach[zone] = 1;
    if (zone > 0) epoch.members[ranks[zone - 1]].zone = zone;
  }
  for (const int rank : ranks) epoch.members[rank].needs_relay = ranks.size() > 1;
}

/// Uneven sites with uneven hosts, in any order of ranks, and at times with closed ports.
inline Epoch draw_epoch(int peers, std::mt19937& random) {
  constexpr Level levels[] = {{}, slow_wan, fast_wan, {2'000, 1'000'000}};
  const auto sites = 1 + random() % (random() % 4 == 0 ? peers : 3);
  const auto hosts = 1 + random() % 5;
  Epoch epoch{.id = 1,
              .within_sites = random() % 5 == 0 ? Level{2'000, 0} : Level{},
              .between_sites = levels[random() % std::size(levels)]};
  std::vector<int> closed;
  for (int rank = 0; rank < peers; ++rank) {
    const auto site = static_cast<std::uint32_t>(random() % sites);
    epoch.members.push_back(
        {.id = rank + 1U, .host = site * hosts + random() % hosts, .site_number = site});
    if (random() % 2 == 0) closed.push_back(rank);
  }
  renumber_sites(epoch);
  if (random() % 3 == 0) close_ports(epoch, closed);
  return epoch;
}

}  // namespace ferrule::test
