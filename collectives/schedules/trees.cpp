// With one tree for each of P parts of n elements in all, a rank sends n(P-1)/P whatever the form:
//
//   ring      a chain along the ring       P-1 hops       2 links
//   halving   a binomial tree              log2 P hops    2 log2 P links, for any P
//   direct    a star                       1 hop          P-1 links
//
// `tree` is the binomial form with the whole buffer as one part.
#include "collectives/schedules/algorithms.h"

namespace ferrule {

Trees::Trees(Builder& builder, Algorithm algorithm) : builder_(builder), algorithm_(algorithm) {
  if (algorithm != Algorithm::ring) return;
  positions_.resize(builder.shape.peers);
  for (int position = 0; position < builder.shape.peers; ++position) {
    positions_[builder.shape.ring[position]] = position;
  }
}

/// A chain grows from its root in `ring_direction`, so that data always flows forward.
Trees::Neighbours Trees::neighbours(int root, int ring_direction) const {
  const Shape& shape = builder_.shape;
  const int peers = shape.peers;
  Neighbours result;
  if (algorithm_ == Algorithm::ring) {
    const int here = positions_[shape.rank];
    const int depth = ((here - positions_[root]) * ring_direction + peers) % peers;
    const auto along = [&](int steps) { return shape.ring[(here + steps + peers) % peers]; };
    if (depth > 0) result.parent = along(-ring_direction);
    if (depth + 1 < peers) result.children.push_back({along(ring_direction), peers - depth - 1});
  } else if (algorithm_ == Algorithm::direct) {
    if (shape.rank != root) result.parent = root;
    for (int distance = 1; shape.rank == root && distance < peers; ++distance) {
      result.children.push_back({builder_.ahead(distance), 1});
    }
  } else {
    const int index = (shape.rank - root + peers) % peers;
    int bit = 1;
    for (; bit < peers && (index & bit) == 0; bit *= 2) {
      const int below = std::min(bit, peers - index - bit);
      if (below > 0) result.children.push_back({builder_.ahead(bit), below});
    }
    if (index > 0) result.parent = builder_.ahead(-bit);
  }
  return result;
}

Block Trees::reduce(int root, Part part, const Block& target) {
  const auto [parent, children] = neighbours(root, -1);
  Block partial = builder_.input(part.offset, part.count);
  for (const Branch& child : children) {
    const Block last = parent < 0 ? target : builder_.for_sending(part.offset);
    partial = builder_.reduce(partial, builder_.receive(child.rank, part.count, child.peers),
                              &child == &children.back() ? last : Block{});
  }
  if (parent >= 0) {
    builder_.send(builder_.sendable(partial, part.offset), parent);
  } else if (children.empty()) {
    partial = builder_.copy(partial, target);
  }
  return partial;
}

void Trees::broadcast(int root, const Block& source, const Block& target) {
  const auto [parent, children] = neighbours(root, 1);
  const bool through_scratch =
      builder_.shape.quantized || (builder_.shape.forwards_from_scratch && !children.empty());
  const Block block =
      parent < 0 ? builder_.sendable(source, source.offset)
                 : builder_.receive(parent, target.count, 1, through_scratch ? Block{} : target);
  for (auto child = children.rbegin(); child != children.rend(); ++child) {
    builder_.send(block, child->rank);
  }
  // The root too takes the decoded values, so that all have the same bits.
  if (parent < 0 || through_scratch) builder_.copy(block, target);
}

void Trees::replicate(int root, const Block& block) {
  const auto [parent, children] = neighbours(root, 1);
  if (parent >= 0) builder_.receive(parent, block.count, 1, block);
  for (const Branch& child : children) builder_.send(block, child.rank);
}

}  // namespace ferrule
