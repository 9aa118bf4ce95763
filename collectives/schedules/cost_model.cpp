// Which algorithm runs. A cost is the time of the busiest rank, in the bytes that a link moves in
// that time. It depends only on what all peers agree on, and on no measurement, so that all choose
// alike and a call gives the same bits in every run.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "collectives/schedules/schedule.h"

namespace ferrule {
namespace {

using enum Algorithm;

/// Whole numbers, so that no rounding mode or CPU can tip a choice.
using Cost = std::uint64_t;

/// Waiting for a message that depends on the one before.
constexpr Cost hop = 32 * 1024;
/// The system calls and wake-up for talking to one more peer.
constexpr Cost partner = 24 * 1024;
/// One more frame to a peer that gets others anyway.
constexpr Cost frame = 1024;
/// What a chain has to move before its next rank starts.
constexpr Cost slice = 256 * 1024;

/// Traffic that leaves the ring, which is laid along the fastest links.
constexpr Cost off_ring(Cost bytes) { return bytes + bytes / 8; }
/// Bytes that are reduced as well as sent.
constexpr Cost reduced(Cost bytes) { return bytes + bytes / 4; }

Cost cost(const Shape& shape, Cost bytes, Algorithm algorithm) {
  const auto peers = static_cast<Cost>(shape.peers);
  const Cost others = peers - 1;
  const Cost rounds = std::bit_width(others);
  const Cost round = hop + partner;
  // Each rank sends, or receives, one part for each other rank.
  const auto one_part_each = [&](Cost part) {
    if (algorithm == ring) return others * (round + part);
    if (algorithm == direct) return hop + others * (partner + off_ring(part));
    return rounds * round + others * (frame + off_ring(part));
  };
  switch (shape.collective) {
    case Collective::all_reduce:
      if (algorithm == tree) return 2 * rounds * (round + off_ring(reduced(bytes)));
      if (algorithm == doubling) {
        return (rounds + (std::has_single_bit(peers) ? 0 : 1)) * (round + off_ring(reduced(bytes)));
      }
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

}  // namespace

std::span<const Algorithm> algorithms_for(const Shape& shape) {
  static constexpr std::array all{doubling, ring, halving, direct, tree};
  static constexpr std::array by_parts{ring, halving, direct};
  static constexpr std::array rooted{direct, tree, ring};
  static constexpr std::array exchanging{direct, doubling};
  switch (shape.collective) {
    case Collective::all_reduce:
      // With doubling every rank would encode the same sum, each in its own way.
      return std::span(all).subspan(shape.quantized ? 1 : 0);
    case Collective::barrier:
      return std::span(all).first(1);
    case Collective::scan:
    case Collective::exclusive_scan:
      return std::span(all).first(2);
    case Collective::all_gather:
    case Collective::reduce_scatter:
      return by_parts;
    case Collective::broadcast:
    case Collective::reduce:
      return rooted;
    case Collective::gather:
    case Collective::scatter:
      return std::span(rooted).first(2);
    case Collective::all_to_all:
      return std::span(exchanging).first(shape.counts.empty() ? 2 : 1);
  }
  return {};
}

Algorithm choose_algorithm(const Shape& shape, std::size_t element_bytes, Algorithm preferred) {
  const auto choices = algorithms_for(shape);
  if (std::find(choices.begin(), choices.end(), preferred) != choices.end()) return preferred;
  const std::size_t count =
      shape.counts.empty()
          ? shape.count
          : std::accumulate(shape.counts.begin(), shape.counts.end(), std::size_t{0}) / shape.peers;
  Algorithm cheapest = choices.front();
  Cost least = UINT64_MAX;
  for (const Algorithm choice : choices) {
    const Cost price = cost(shape, count * element_bytes, choice);
    if (price < least) cheapest = choice;
    least = std::min(least, price);
  }
  return cheapest;
}

}  // namespace ferrule
