// Each rank is the root of one share: the share is reduced to it, and broadcast from it. `tree` and
// `doubling` have the whole buffer as their one share. `hierarchical` gives every hub the same
// number of shares, whatever its size, since the hubs' links are what limits it.
//
// A call that resumes leaves out what is finished. Every other element stays in the share that it
// would have had, so with the same members it gets the same bits as in an undisturbed call.
#include <algorithm>
#include <bit>

#include "collectives/schedules/algorithms.h"

namespace ferrule {
namespace {

struct RootedPart {
  Part part;
  Trees::Root root;
};

/// Shares that start on a cache line, whatever the element's size.
std::vector<Part> split(std::size_t count, int shares) {
  const std::size_t share = ((count + shares - 1) / shares + 63) / 64 * 64;
  std::vector<Part> parts;
  for (int index = 0; index < shares; ++index) {
    const std::size_t offset = std::min(count, share * index);
    parts.push_back({offset, std::min(share, count - offset)});
  }
  return parts;
}

std::vector<RootedPart> unfinished_parts(const Shape& shape, std::span<const Trees::Root> roots) {
  std::vector<RootedPart> parts;
  auto finished = shape.finished.begin();
  auto root = roots.begin();
  for (const Part& share : split(shape.count, static_cast<int>(roots.size()))) {
    const std::size_t end = share.offset + share.count;
    std::size_t offset = share.offset;
    while (finished != shape.finished.end() && finished->part.offset < end) {
      const auto [start, count] = finished->part;
      if (offset < start) parts.push_back({{offset, start - offset}, *root});
      offset = start + count;
      if (offset > end) break;
      ++finished;
    }
    // In a whole call even an empty share is sent, so that every rank hears from every other.
    if (offset < end || shape.finished.empty()) parts.push_back({{offset, end - offset}, *root});
    ++root;
  }
  return parts;
}

Block output_of(Part part) { return Builder::output(part.offset, part.count); }

void reduce_and_broadcast(Builder& builder, Trees& trees, std::span<const RootedPart> parts) {
  std::vector<Block> results;
  results.reserve(parts.size());
  for (const auto& [part, root] : parts) {
    if (builder.shape.quantized && root.rank == builder.shape.rank) {
      // The final value is the one that the others will decode.
      const Block sum = trees.reduce(root, part, builder.like_output(part.count));
      results.push_back(builder.sendable(sum, part.offset));
    } else {
      results.push_back(trees.reduce(root, part, output_of(part)));
    }
  }
  for (std::size_t index = 0; index < parts.size(); ++index) {
    trees.broadcast(parts[index].root, results[index], output_of(parts[index].part));
  }
}

/// Returns the width, as do the three below.
std::size_t reduce_flat(Builder& builder, Trees& trees, Algorithm algorithm) {
  const Shape& shape = builder.shape;
  const bool is_whole = algorithm == Algorithm::tree || algorithm == Algorithm::doubling;
  std::vector<Trees::Root> roots;
  const int shares = is_whole ? 1 : shape.peers;
  roots.reserve(shares);
  for (int rank = 0; rank < shares; ++rank) roots.push_back({rank});
  const std::vector<RootedPart> parts = unfinished_parts(shape, roots);
  if (algorithm == Algorithm::doubling) {
    for (const RootedPart& each : parts) all_reduce_by_doubling(builder, each.part);
  } else {
    reduce_and_broadcast(builder, trees, parts);
  }
  const std::size_t rounds = std::bit_width(static_cast<std::size_t>(shape.peers - 1));
  return parts.size() * (is_whole ? std::max<std::size_t>(rounds, 1) : 1);
}

std::size_t reduce_by_levels(Builder& builder, Trees& trees) {
  const Shape& shape = builder.shape;
  const Hierarchy& hierarchy = *shape.hierarchy;
  const Arrangement arrangement = arrange(shape);
  // An exchange has a root in every domain, so only the lanes of these roots count.
  const auto hubs =
      std::span(hierarchy.hubs).first(arrangement.exchanges ? 1 : hierarchy.hubs.size());
  std::vector<Trees::Root> roots;
  for (const int hub : hubs) {
    for (int lane = 0; lane < arrangement.lanes; ++lane) {
      roots.push_back({hierarchy.domains[hub].gate(lane), lane});
    }
  }
  const std::vector<RootedPart> parts = unfinished_parts(shape, roots);
  if (arrangement.exchanges) {
    Trees at_home(builder, Algorithm::hierarchical, Trees::Extent::own_domain);
    for (const auto& [part, root] : parts) {
      all_reduce_by_exchange(builder, at_home, root.lane.value_or(0), part);
    }
  } else {
    reduce_and_broadcast(builder, trees, parts);
  }
  return width_of(hierarchy, arrangement, parts.size(),
                  (parts.size() + hubs.size() - 1) / hubs.size());
}

/// A rank holds the sum so far, the old residual, and every rank's encoded block.
std::size_t reduce_sparse(Builder& builder, Trees& trees) {
  const Shape& shape = builder.shape;
  const Trees::Root whole[] = {{0}};
  const std::vector<RootedPart> parts = unfinished_parts(shape, whole);
  for (const RootedPart& each : parts) all_reduce_by_gathering(builder, trees, each.part);
  return parts.size() * (2 + shape.peers / shape.sparsity.compression());
}

std::size_t copy_finished_parts(Builder& builder, Trees& trees) {
  std::size_t copied = 0;
  for (const auto& [part, holder] : builder.shape.finished) {
    if (holder < 0) continue;
    trees.replicate({holder}, output_of(part));
    ++copied;
  }
  return copied;
}

}  // namespace

std::size_t all_reduce(Builder& builder, Algorithm algorithm) {
  Trees trees(builder, algorithm);
  const std::size_t reduced = builder.shape.gathers() ? reduce_sparse(builder, trees)
                              : algorithm == Algorithm::hierarchical
                                  ? reduce_by_levels(builder, trees)
                                  : reduce_flat(builder, trees, algorithm);
  return std::max<std::size_t>(reduced + copy_finished_parts(builder, trees), 1);
}

}  // namespace ferrule
