#include "master/core/repair.h"

#include <algorithm>
#include <map>

namespace ferrule {
namespace {

/// The elements of one survivor reach up to `end`.
struct Holding {
  std::uint64_t end = 0;
  PeerId peer = 0;
};

/// A place at which ranges of survivors begin or end.
struct Edge {
  std::int64_t holders_added = 0;
  Holding longest;  ///< Of those that begin here.
};

using Edges = std::map<std::uint64_t, Edge>;

/// A holder serves for as long as it can, and the one that reaches furthest follows it. That makes
/// the fewest ranges.
std::vector<KeptRange> sweep(const Edges& edges, std::int64_t survivors) {
  std::vector<KeptRange> kept;
  std::int64_t holders = 0;
  Holding longest;
  Holding serving;
  for (auto edge = edges.begin(); edge != edges.end(); ++edge) {
    const std::uint64_t offset = edge->first;
    holders += edge->second.holders_added;
    if (edge->second.longest.end > longest.end) longest = edge->second.longest;
    if (holders == 0) continue;
    if (serving.end <= offset) serving = longest;
    const PeerId holder = holders == survivors ? 0 : serving.peer;
    if (kept.empty() || kept.back().end() != offset || kept.back().holder != holder) {
      kept.push_back({{offset, 0}, holder});
    }
    kept.back().count += std::next(edge)->first - offset;
  }
  return kept;
}

}  // namespace

std::vector<Repair> plan_repairs(const Epoch& epoch, std::span<const Reporter> survivors,
                                 std::uint64_t first_call) {
  std::map<std::uint64_t, Edges> calls;
  for (const auto& [rank, report] : survivors) {
    for (const CallProgress& progress : report->progress) {
      if (progress.call < first_call) continue;
      for (const Range& range : progress.finished) {
        Edges& edges = calls[progress.call];
        --edges[range.end()].holders_added;
        Edge& start = edges[range.offset];
        ++start.holders_added;
        if (range.end() > start.longest.end) start.longest = {range.end(), epoch.members[rank].id};
      }
    }
  }
  std::vector<Repair> repairs;
  repairs.reserve(calls.size());
  for (const auto& [call, edges] : calls) {
    repairs.push_back({call, sweep(edges, std::ssize(survivors))});
  }
  return repairs;
}

}  // namespace ferrule
