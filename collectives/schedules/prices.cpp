#include "collectives/schedules/prices.h"

#include <algorithm>
#include <bit>

namespace ferrule {
namespace {

using enum Algorithm;

/// Waiting for a message that depends on the one before.
constexpr Cost hop = 32 * 1024;
/// The system calls and wake-up for talking to one more peer.
constexpr Cost partner = 24 * 1024;
constexpr Cost round = hop + partner;
/// One more frame to a peer that gets others anyway.
constexpr Cost frame = 1024;
/// What a chain has to move before its next rank starts.
constexpr Cost slice = 256 * 1024;
/// The unit of cost, in bytes a microsecond.
constexpr Cost lan_rate = 1250;
/// More traffic than this is hopeless in any case, and its cost could overflow.
constexpr Cost most_traffic_bytes = Cost{1} << 50;
/// A long link is several connections, each with a window that must grow. A rank that has more
/// partners than this pays half a crossing for each further one.
constexpr Cost free_distant_partners = 32;

/// Traffic that leaves the ring, which is laid along the fastest links.
constexpr Cost off_ring(Cost bytes) { return bytes + bytes / 8; }

Cost delay_of(const Distance& distance) { return distance.round_trip_us / 2 * lan_rate; }
Cost time_of(Cost bytes, const Distance& distance) {
  return std::min(bytes, most_traffic_bytes) * lan_rate / distance.rate();
}

/// Ranks beyond a power of two add a round at either end.
Cost doubling_rounds(Cost peers) {
  return std::bit_width(peers - 1) + (std::has_single_bit(peers) ? 0 : 1);
}

}  // namespace

Cost cost_on_lan(const Load& load, Algorithm algorithm) {
  const Cost peers = load.peers;
  const Cost bytes = load.bytes;
  const Cost others = peers - 1;
  const Cost rounds = std::bit_width(others);
  // Each rank sends, or receives, one part for each other rank.
  const auto one_part_each = [&](Cost part) {
    if (algorithm == ring) return others * (round + part);
    if (algorithm == direct) return hop + others * (partner + off_ring(part));
    return rounds * round + others * (frame + off_ring(part));
  };
  switch (load.collective) {
    case Collective::all_reduce:
      if (algorithm == tree) return 2 * rounds * (round + off_ring(reduced(bytes)));
      if (algorithm == doubling) return doubling_rounds(peers) * (round + off_ring(reduced(bytes)));
      return one_part_each(reduced(bytes / peers)) + one_part_each(bytes / peers);
    case Collective::all_gather:
    case Collective::reduce_scatter:
    case Collective::gather:
    case Collective::scatter:
      return one_part_each(bytes);
    case Collective::all_to_all:
      if (algorithm == direct) return one_part_each(bytes);
      return rounds * (round + peers / 2 * (frame + off_ring(bytes)));
    default:
      if (algorithm == ring)
        return others * (round + std::min(bytes, slice)) + bytes - std::min(bytes, slice);
      if (algorithm == direct) return one_part_each(bytes);
      return rounds * (round + off_ring(bytes));
  }
}

Traffic traffic_of(const Load& load, Algorithm algorithm, const Hierarchy::Division& division) {
  const Cost peers = load.peers;
  const Cost bytes = load.bytes;
  const Cost others = peers - 1;
  const Cost rounds = std::bit_width(others);
  const auto inside = static_cast<Cost>(division.most_peers);
  const Cost outside = peers - static_cast<Cost>(division.fewest_peers);
  const Cost borders = std::min(static_cast<Cost>(division.units), others);
  const auto one_part_each = [&](Cost part, Cost phases) -> Traffic {
    if (algorithm == ring) return {phases * borders, phases * others * part};
    if (algorithm == direct) return {phases, phases * inside * (peers - inside) * part, outside};
    return {phases * rounds, phases * inside * others * part};
  };
  const auto whole_in_each_of = [&](Cost count) { return Traffic{count, count * inside * bytes}; };
  const Traffic star{1, outside * bytes, outside};
  switch (load.collective) {
    case Collective::all_reduce:
      if (algorithm == tree) return whole_in_each_of(2 * rounds);
      if (algorithm == doubling) return whole_in_each_of(doubling_rounds(peers));
      return one_part_each(bytes / peers, 2);
    case Collective::all_gather:
    case Collective::reduce_scatter:
      return one_part_each(bytes, 1);
    case Collective::gather:
    case Collective::scatter:
      return algorithm == direct ? star : one_part_each(bytes, 1);
    case Collective::all_to_all:
      if (algorithm == direct) return one_part_each(bytes, 1);
      return {rounds, rounds * inside * (peers / 2) * bytes};
    case Collective::scan:
    case Collective::exclusive_scan:
      // The chain of a scan goes by rank, and not along the ring.
      return algorithm == ring ? Traffic{others, inside * bytes} : whole_in_each_of(rounds);
    default:
      if (algorithm == ring) return {borders, bytes + (borders - 1) * std::min(bytes, slice)};
      return algorithm == direct ? star : whole_in_each_of(rounds);
  }
}

Cost cost_across(const Distance& distance, const Traffic& traffic) {
  const Cost surplus = traffic.partners - std::min(traffic.partners, free_distant_partners);
  return traffic.crossings * (hop + delay_of(distance)) + surplus * delay_of(distance) / 2 +
         time_of(traffic.bytes, distance);
}

Cost cost_of_trees(Algorithm form, Cost peers, Cost trees, Cost bytes, const Distance& distance) {
  const Cost others = peers - 1;
  const Cost part = bytes / std::min(trees, peers);
  const Cost hops = form == ring ? others : std::bit_width(others);
  const Cost busiest = form == ring
                           ? std::max(hops * std::min(part, slice), std::min(bytes, hops * part))
                           : off_ring(std::max(hops * part, bytes / peers * others));
  return hops * (round + delay_of(distance)) + time_of(busiest, distance);
}

}  // namespace ferrule
