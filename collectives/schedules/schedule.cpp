#include <algorithm>
#include <bit>

#include "collectives/schedules/algorithms.h"

namespace ferrule {
namespace {

std::vector<Part> parts_of(const Shape& shape, std::span<const std::size_t> counts) {
  std::vector<Part> parts;
  std::size_t offset = 0;
  for (int rank = 0; rank < shape.peers; ++rank) {
    parts.push_back({offset, counts.empty() ? shape.count : counts[rank]});
    offset += parts.back().count;
  }
  return parts;
}

Block output(Part part) { return Builder::output(part.offset, part.count); }

void all_gather(Builder& builder, Algorithm algorithm, std::span<const Part> parts) {
  Trees trees(builder, algorithm);
  for (int root = 0; root < builder.shape.peers; ++root) {
    trees.broadcast({root}, builder.input(0, parts[root].count), output(parts[root]));
  }
}

void reduce_scatter(Builder& builder, Algorithm algorithm, std::span<const Part> parts) {
  Trees trees(builder, algorithm);
  for (int root = 0; root < builder.shape.peers; ++root) {
    trees.reduce({root}, parts[root], Builder::output(0, parts[root].count));
  }
}

/// An all-reduce finds its own.
std::size_t width_of(const Shape& shape, Algorithm algorithm) {
  const auto peers = static_cast<std::size_t>(shape.peers);
  switch (shape.collective) {
    case Collective::broadcast:
      return 1;
    case Collective::barrier:
    case Collective::reduce:
    case Collective::scan:
    case Collective::exclusive_scan:
      if (algorithm == Algorithm::direct) return peers;
      if (algorithm == Algorithm::hierarchical) {
        return width_of(*shape.hierarchy, arrange(shape), 1, 1);
      }
      return algorithm == Algorithm::ring ? 1 : std::max<std::size_t>(1, std::bit_width(peers - 1));
    case Collective::reduce_scatter:
      if (algorithm != Algorithm::hierarchical) return peers;
      return width_of(*shape.hierarchy, arrange(shape), peers, shape.hierarchy->top().most_peers);
    case Collective::all_to_all:
      // Half of the parts move in each round, and distant ranks send those of all rounds ahead.
      if (algorithm == Algorithm::doubling && shape.hierarchy != nullptr &&
          shape.hierarchy->longest().is_long()) {
        return peers * std::max<std::size_t>(1, (std::bit_width(peers - 1) + 1) / 2);
      }
      return peers;
    default:
      return peers;
  }
}

}  // namespace

Schedule make_schedule(const Shape& shape, Algorithm algorithm) {
  Builder builder(shape);
  const Part whole{0, shape.count};
  const std::vector<Part> parts = parts_of(shape, shape.counts);
  std::size_t width = width_of(shape, algorithm);
  switch (shape.collective) {
    case Collective::all_reduce:
      width = all_reduce(builder, algorithm);
      break;
    case Collective::barrier:
      if (algorithm == Algorithm::hierarchical) {
        all_reduce(builder, algorithm);
      } else {
        barrier_by_dissemination(builder);
      }
      break;
    case Collective::broadcast:
      Trees(builder, algorithm)
          .broadcast({shape.root}, builder.input(0, shape.count), output(whole));
      break;
    case Collective::reduce:
      Trees(builder, algorithm).reduce({shape.root}, whole, output(whole));
      break;
    case Collective::all_gather:
      all_gather(builder, algorithm, parts);
      break;
    case Collective::reduce_scatter:
      reduce_scatter(builder, algorithm, parts);
      break;
    case Collective::gather:
      gather(builder, algorithm, parts);
      break;
    case Collective::scatter:
      scatter(builder, algorithm, parts);
      break;
    case Collective::all_to_all:
      algorithm == Algorithm::direct
          ? all_to_all_directly(builder, parts, parts_of(shape, shape.receive_counts))
          : all_to_all_by_doubling(builder, parts);
      break;
    case Collective::scan:
    case Collective::exclusive_scan:
      algorithm == Algorithm::ring ? scan_by_chain(builder) : scan_by_doubling(builder);
      break;
  }
  builder.schedule.width = width;
  builder.schedule.count = shape.count;
  if (shape.hierarchy != nullptr) builder.schedule.longest = shape.hierarchy->longest();
  return std::move(builder.schedule);
}

}  // namespace ferrule
