// Which algorithm runs, and how a hierarchical one is arranged. The choice depends only on the
// call's arguments and on the epoch, so all peers choose alike.
#include <algorithm>
#include <array>
#include <numeric>

#include "collectives/schedules/prices.h"

namespace ferrule {
namespace {

using enum Algorithm;

/// No choice changes beyond this size, and no cost overflows below it.
constexpr Cost most_bytes = Cost{1} << 34;
/// Several ranks of a domain share the work of speaking for it, if each gets a part of this size.
constexpr Cost least_part_bytes = 256 * 1024;
/// One pair of gates carries this many bytes a microsecond with ease. On a slower link, the
/// connections of more pairs would only overflow its queue.
constexpr Cost rate_per_lane = 160;
constexpr Cost most_lanes = 8;

/// The call, with the bytes that it moves within a site and from one site to another.
struct Loads {
  explicit Loads(const Shape& shape) : must_exchange(shape.sparsity && !shape.gathers()) {
    const auto peers = static_cast<Cost>(shape.peers);
    const Cost count =
        shape.counts.empty()
            ? shape.count
            : std::accumulate(shape.counts.begin(), shape.counts.end(), Cost{0}) / peers;
    const auto of = [&](bool is_encoded) {
      const Cost encoded =
          shape.sparsity ? shape.sparsity.bytes_of(count) : count * shape.encoded_bytes;
      const Cost bytes = is_encoded ? encoded : count * shape.element_bytes;
      return Load{shape.gathers() ? Collective::all_gather : shape.collective, peers,
                  std::min(bytes, most_bytes)};
    };
    near = of(shape.quantized && !shape.only_between_sites);
    far = of(shape.quantized);
  }

  Load near{};
  Load far{};
  bool must_exchange;
};

template <class Choice>
struct Cheapest {
  void consider(const Choice& other, Cost price) {
    if (price < cost) *this = {other, price};
  }

  Choice choice{};
  Cost cost = UINT64_MAX;
};

bool has_parts(Collective collective) {
  return collective == Collective::all_gather || collective == Collective::reduce_scatter;
}

/// Traffic that takes no heed of relays crosses twice, and loads the hubs with that of the others.
Traffic through_relays(const Hierarchy& hierarchy, Traffic traffic) {
  const Cost domains = hierarchy.domains.size();
  const Cost hubs = hierarchy.hubs.size();
  if (hubs == domains) return traffic;
  return {2 * traffic.crossings + 1, traffic.bytes * std::min<Cost>(domains / hubs + 1, 64),
          traffic.partners};
}

Cost flat_cost(const Hierarchy* hierarchy, const Loads& loads, Algorithm algorithm) {
  Cost cost = cost_on_lan(loads.near, algorithm);
  if (hierarchy == nullptr) return cost;
  const Hierarchy::Division& sites = hierarchy->sites;
  const Hierarchy::Division& hosts = hierarchy->hosts;
  if (sites.units > 1) {
    cost += cost_across(sites.distance,
                        through_relays(*hierarchy, traffic_of(loads.far, algorithm, sites)));
  }
  // With one rank on each host of a LAN, the cost on a LAN has it all. Its rate matters only where
  // it is weighed against that between sites.
  const bool is_rated = sites.units > 1 && hosts.distance.bytes_per_second > 0;
  if (hosts.units > sites.units && (hosts.most_peers > 1 || hosts.distance.is_long() || is_rated)) {
    cost += cost_across(hosts.distance, traffic_of(loads.near, algorithm, hosts));
  }
  return cost;
}

/// The trees over the ranks of a host, and over the hosts of a domain.
Cost cost_within_domains(const Hierarchy& hierarchy, const Load& load, Algorithm form, Cost lanes) {
  const auto one_way = [&](Cost bytes) {
    return cost_of_trees(form, hierarchy.hosts.most_peers, lanes, bytes, {}) +
           cost_of_trees(form, hierarchy.most_hosts, lanes, bytes, hierarchy.hosts.distance);
  };
  if (has_parts(load.collective)) return one_way(load.bytes * load.peers);
  if (load.collective != Collective::all_reduce) return one_way(load.bytes);
  return one_way(reduced(load.bytes)) + one_way(load.bytes);
}

/// Between domains, the call is a flat one in which each domain is a peer.
Cost cost_between_domains(const Hierarchy& hierarchy, const Load& load, const Arrangement& way) {
  const Hierarchy::Division& top = hierarchy.top();
  const auto domains = static_cast<Cost>(top.units);
  Load whole{way.exchanges ? Collective::all_gather : load.collective, domains, load.bytes};
  if (has_parts(load.collective)) {
    // A chain carries all parts but those of its last domain. Otherwise the largest sends the most.
    whole.bytes = way.outer == ring ? load.bytes * (load.peers - top.fewest_peers) / (domains - 1)
                                    : load.bytes * top.most_peers;
  }
  Traffic traffic = traffic_of(whole, way.outer, {.units = top.units});
  if (whole.collective == Collective::all_reduce && way.outer == direct) {
    // Only hubs are roots, so no relay is needed.
    const Cost hubs = hierarchy.hubs.size();
    traffic.bytes = load.bytes * (domains + hubs - 2) / hubs;
  } else {
    traffic = through_relays(hierarchy, traffic);
  }
  const Load lane{whole.collective, domains, whole.bytes / way.lanes};
  return cost_on_lan(lane, way.outer) + cost_across(top.distance, traffic);
}

int lanes_for(const Hierarchy& hierarchy, const Load& load, bool exchanges) {
  Cost lanes = std::min({hierarchy.top().distance.rate() / rate_per_lane + 1,
                         static_cast<Cost>(hierarchy.most_gates), most_lanes});
  if (!has_parts(load.collective)) {
    const Cost roots = exchanges ? 1 : hierarchy.hubs.size();
    const Cost parts =
        load.collective == Collective::all_reduce ? load.bytes / least_part_bytes : 0;
    lanes = std::clamp<Cost>(parts / roots, 1, lanes);
  }
  return static_cast<int>(lanes);
}

Cheapest<Arrangement> cheapest_arrangement(const Hierarchy& hierarchy, Loads loads) {
  if (loads.near.collective == Collective::barrier) {
    loads.near.collective = loads.far.collective = Collective::all_reduce;
  }
  Cheapest<Arrangement> cheapest;
  const auto consider = [&](Algorithm outer, bool exchanges) {
    // The gate of a sparse exchange holds its site's residual, so it must not change with the rate.
    const int lanes = loads.must_exchange ? 1 : lanes_for(hierarchy, loads.near, exchanges);
    Arrangement way{ring, outer, lanes, exchanges};
    const Cost between = cost_between_domains(hierarchy, loads.far, way);
    for (const Algorithm inner : {ring, halving}) {
      way.inner = inner;
      cheapest.consider(way,
                        between + cost_within_domains(hierarchy, loads.near, inner, way.lanes));
    }
  };
  if (loads.near.collective == Collective::all_reduce) consider(direct, true);
  if (loads.must_exchange) return cheapest;
  for (const Algorithm outer : {direct, ring, halving}) consider(outer, false);
  return cheapest;
}

}  // namespace

std::span<const Algorithm> algorithms_for(const Shape& shape) {
  static constexpr std::array all{doubling, ring, halving, direct, tree, hierarchical};
  static constexpr std::array by_parts{ring, halving, direct, hierarchical};
  static constexpr std::array rooted{direct, tree, ring, hierarchical};
  static constexpr std::array barriers{doubling, hierarchical};
  static constexpr std::array exchanging{direct, doubling};
  const auto by_levels_too = [&](std::span<const Algorithm> algorithms) {
    const bool has_levels = shape.hierarchy != nullptr && shape.hierarchy->has_levels();
    return algorithms.first(algorithms.size() - (has_levels ? 0 : 1));
  };
  switch (shape.collective) {
    case Collective::all_reduce:
      if (shape.sparsity) return shape.gathers() ? by_levels_too(by_parts) : std::span(all).last(1);
      // With doubling every rank would encode the same sum, each in its own way.
      return by_levels_too(all).subspan(shape.quantized ? 1 : 0);
    case Collective::barrier:
      return by_levels_too(barriers);
    case Collective::scan:
    case Collective::exclusive_scan:
      return std::span(all).first(2);
    case Collective::all_gather:
    case Collective::reduce_scatter:
      return by_levels_too(by_parts);
    case Collective::broadcast:
    case Collective::reduce:
      return by_levels_too(rooted);
    case Collective::gather:
    case Collective::scatter:
      return std::span(rooted).first(2);
    case Collective::all_to_all:
      return std::span(exchanging).first(shape.counts.empty() ? 2 : 1);
  }
  return {};
}

Algorithm choose_algorithm(const Shape& shape, Algorithm preferred) {
  const auto choices = algorithms_for(shape);
  if (std::find(choices.begin(), choices.end(), preferred) != choices.end()) return preferred;
  const Loads loads(shape);
  Cheapest<Algorithm> cheapest;
  for (const Algorithm choice : choices) {
    cheapest.consider(choice, choice == hierarchical
                                  ? cheapest_arrangement(*shape.hierarchy, loads).cost
                                  : flat_cost(shape.hierarchy, loads, choice));
  }
  return cheapest.choice;
}

Arrangement arrange(const Shape& shape) {
  return cheapest_arrangement(*shape.hierarchy, Loads(shape)).choice;
}

}  // namespace ferrule
