#include "collectives/schedules/hierarchy.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace ferrule {
namespace {

/// Counts the ranks for which `unit_of` gives the same.
Hierarchy::Division divide(std::span<const Hierarchy::Position> positions, Distance distance,
                           const auto& unit_of) {
  std::map<decltype(unit_of(positions.front())), int> peers;
  for (const Hierarchy::Position& position : positions) ++peers[unit_of(position)];
  Hierarchy::Division division{.distance = peers.size() > 1 ? distance : Distance{},
                               .units = static_cast<int>(peers.size()),
                               .fewest_peers = static_cast<int>(positions.size())};
  for (const auto& [unit, count] : peers) {
    division.most_peers = std::max(division.most_peers, count);
    division.fewest_peers = std::min(division.fewest_peers, count);
  }
  return division;
}

/// Labels can put the ranks of one host into different sites, and then it counts once in each.
auto host_of(const Hierarchy::Position& position) {
  return std::pair(position.site, position.host);
}

}  // namespace

std::uint64_t Distance::rate() const {
  if (bytes_per_second == 0) return is_long() ? 125 : 1250;
  return std::max<std::uint64_t>(bytes_per_second / 1'000'000, 1);
}

Hierarchy::Hierarchy(std::span<const Position> positions, std::span<const int> ring,
                     Distance within_sites, Distance between_sites)
    : sites(divide(positions, between_sites, [](const Position& one) { return one.site; })),
      hosts(divide(positions, within_sites, host_of)),
      seats(positions.size()) {
  if (hosts.units == sites.units) hosts.distance = {};
  seat_ranks(positions, ring);
  choose_gates(positions);
}

void Hierarchy::seat_ranks(std::span<const Position> positions, std::span<const int> ring) {
  std::map<std::uint64_t, int> domain_numbers;
  std::map<std::pair<std::uint32_t, std::uint64_t>, int> host_numbers;
  for (const int rank : ring) {
    const Position& position = positions[rank];
    Seat& seat = seats[rank];
    const std::uint64_t unit = sites.units > 1 ? position.site : position.host;
    seat.domain = domain_numbers.emplace(unit, domains.size()).first->second;
    Domain& domain =
        seat.domain < std::ssize(domains) ? domains[seat.domain] : domains.emplace_back();
    seat.host = host_numbers.emplace(host_of(position), domain.hosts.size()).first->second;
    if (seat.host == std::ssize(domain.hosts)) domain.hosts.emplace_back();
    seat.place = static_cast<int>(domain.hosts[seat.host].size());
    domain.hosts[seat.host].push_back(rank);
    ++domain.peers;
    most_hosts = std::max(most_hosts, seat.host + 1);
  }
}

void Hierarchy::choose_gates(std::span<const Position> positions) {
  const auto is_open = [&](int rank) { return positions[rank].is_open; };
  for (int number = 0; number < std::ssize(domains); ++number) {
    Domain& domain = domains[number];
    for (std::size_t turn = 0; std::ssize(domain.gates) < domain.peers; ++turn) {
      for (const std::vector<int>& host : domain.hosts) {
        if (turn >= host.size()) continue;
        seats[host[turn]].lane = static_cast<int>(domain.gates.size());
        domain.gates.push_back(host[turn]);
      }
    }
    if (std::any_of(domain.gates.begin(), domain.gates.end(), is_open)) {
      std::erase_if(domain.gates, [&](int rank) { return !is_open(rank); });
      hubs.push_back(number);
    }
    most_gates = std::max(most_gates, static_cast<int>(domain.gates.size()));
  }
  if (!hubs.empty()) return;
  hubs.resize(domains.size());
  std::iota(hubs.begin(), hubs.end(), 0);
}

bool Hierarchy::are_distant(int one, int other) const {
  if (!in_one_site(one, other)) return sites.distance.is_long();
  return hosts.distance.is_long() &&
         (seats[one].domain != seats[other].domain || seats[one].host != seats[other].host);
}

Distance Hierarchy::longest() const {
  return sites.distance.round_trip_us >= hosts.distance.round_trip_us ? sites.distance
                                                                      : hosts.distance;
}

}  // namespace ferrule
