// Where the ranks of a group are: on which hosts, in which sites, and how far apart those are.
// It is made from the epoch alone, so every rank has the same.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ferrule {

/// The network between two hosts or two sites.
struct Distance {
  std::uint64_t round_trip_us = 0;     ///< 0 on a LAN.
  std::uint64_t bytes_per_second = 0;  ///< 0 if it is not known.

  [[nodiscard]] bool is_long() const { return round_trip_us > 0; }
  /// In bytes a microsecond. An unknown rate is taken for 10 Gbit/s on a LAN, and 1 Gbit/s beyond.
  [[nodiscard]] std::uint64_t rate() const;
};

class Hierarchy {
 public:
  /// What the epoch says of one rank.
  struct Position {
    std::uint32_t site = 0;
    std::uint64_t host = 0;
    bool is_open = true;  ///< It needs no relay to reach any other rank.
  };

  /// A unit of the top level: a site, or a host if there is only one site.
  struct Domain {
    std::vector<std::vector<int>> hosts;  ///< Their ranks, in the order of the ring.
    /// The ranks that may speak for it, from each host in turn: the open ones, if it has any.
    std::vector<int> gates;
    int peers = 0;

    [[nodiscard]] int gate(int lane) const { return gates[lane % std::ssize(gates)]; }
  };

  struct Seat {
    int domain = 0;
    int host = 0;   ///< Within its domain.
    int place = 0;  ///< Within its host.
    int lane = 0;   ///< Its turn within its domain.
  };

  /// How the ranks divide into sites, or into hosts.
  struct Division {
    Distance distance;
    int units = 1;
    int most_peers = 1;  ///< In one unit.
    int fewest_peers = 1;
  };

  /// One rank by itself.
  Hierarchy() = default;
  /// `positions` is by rank.
  Hierarchy(std::span<const Position> positions, std::span<const int> ring, Distance within_sites,
            Distance between_sites);

  /// Whether there is any level to go by: several sites, or several hosts and more ranks than that.
  [[nodiscard]] bool has_levels() const {
    return sites.units > 1 || (hosts.units > 1 && hosts.most_peers > 1);
  }
  /// The division into domains.
  [[nodiscard]] const Division& top() const { return sites.units > 1 ? sites : hosts; }
  [[nodiscard]] bool in_one_site(int one, int other) const {
    return sites.units == 1 || seats[one].domain == seats[other].domain;
  }
  [[nodiscard]] bool are_distant(int one, int other) const;
  /// That of the two ranks that are furthest apart.
  [[nodiscard]] Distance longest() const;

  Division sites;
  Division hosts;
  int most_hosts = 1;           ///< In one domain.
  int most_gates = 1;           ///< Likewise.
  std::vector<Domain> domains;  ///< In the order of the ring.
  /// The domains that reach all the others without a relay, or all domains if there is none.
  std::vector<int> hubs;
  std::vector<Seat> seats;  ///< By rank.

 private:
  void seat_ranks(std::span<const Position> positions, std::span<const int> ring);
  void choose_gates(std::span<const Position> positions);
};

}  // namespace ferrule
