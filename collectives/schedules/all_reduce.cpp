// Each rank is the root of one share: the share is reduced to it, and broadcast from it. `tree` and
// `doubling` have the whole buffer as their one share.
//
// A call that resumes leaves out what is finished. Every other element stays in the share that it
// would have had, so with the same members it gets the same bits as in an undisturbed call.
#include <algorithm>

#include "collectives/schedules/algorithms.h"

namespace ferrule {
namespace {

struct RootedPart {
  Part part;
  int root;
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

std::vector<RootedPart> unfinished_parts(const Shape& shape, int shares) {
  std::vector<RootedPart> parts;
  auto finished = shape.finished.begin();
  int root = 0;
  for (const Part& share : split(shape.count, shares)) {
    const std::size_t end = share.offset + share.count;
    std::size_t offset = share.offset;
    while (finished != shape.finished.end() && finished->part.offset < end) {
      const auto [start, count] = finished->part;
      if (offset < start) parts.push_back({{offset, start - offset}, root});
      offset = start + count;
      if (offset > end) break;
      ++finished;
    }
    // In a whole call even an empty share is sent, so that every rank hears from every other.
    if (offset < end || shape.finished.empty()) parts.push_back({{offset, end - offset}, root});
    ++root;
  }
  return parts;
}

Block output_of(Part part) { return Builder::output(part.offset, part.count); }

void reduce_and_broadcast(Builder& builder, Trees& trees, std::span<const RootedPart> parts) {
  std::vector<Block> results;
  results.reserve(parts.size());
  for (const auto& [part, root] : parts) {
    if (builder.shape.quantized && root == builder.shape.rank) {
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

}  // namespace

std::size_t all_reduce(Builder& builder, Algorithm algorithm) {
  const Shape& shape = builder.shape;
  const bool is_whole = algorithm == Algorithm::tree || algorithm == Algorithm::doubling;
  const std::vector<RootedPart> parts = unfinished_parts(shape, is_whole ? 1 : shape.peers);
  Trees trees(builder, algorithm);
  if (algorithm == Algorithm::doubling) {
    for (const RootedPart& each : parts) all_reduce_by_doubling(builder, each.part);
  } else {
    reduce_and_broadcast(builder, trees, parts);
  }
  std::size_t copied = 0;
  for (const auto& [part, holder] : shape.finished) {
    if (holder < 0) continue;
    trees.replicate(holder, output_of(part));
    ++copied;
  }
  return parts.size() + copied;
}

}  // namespace ferrule
