// The pieces that `make_schedule` puts collectives together from.
#pragma once

#include <vector>

#include "collectives/schedules/schedule.h"

namespace ferrule {

/// Moves one block to or from a root along a spanning tree. Most collectives are one such tree, or
/// one for each rank's part, and the algorithm is the tree's form (see trees.cpp).
class Trees {
 public:
  Trees(Builder& builder, Algorithm algorithm);

  /// The root reduces `part` of all inputs into `target`, which is returned there.
  Block reduce(int root, Part part, const Block& target);
  /// The root's `source` reaches `target` on every rank.
  void broadcast(int root, const Block& source, const Block& target);
  /// The same for a block that the root has in its output, which is never encoded.
  void replicate(int root, const Block& block);

 private:
  struct Branch {
    int rank;
    int peers;  ///< In its subtree.
  };
  struct Neighbours {
    int parent = -1;
    std::vector<Branch> children;  ///< The smallest subtree first.
  };

  [[nodiscard]] Neighbours neighbours(int root, int ring_direction) const;

  Builder& builder_;
  Algorithm algorithm_;
  std::vector<int> positions_;
};

/// Returns how many parts it treats. It writes each block of the output once, with its final value.
std::size_t all_reduce(Builder& builder, Algorithm algorithm);
void all_reduce_by_doubling(Builder& builder, Part part);
void barrier_by_dissemination(Builder& builder);
void scan_by_doubling(Builder& builder);
void scan_by_chain(Builder& builder);

/// `parts` are those of the root's buffer.
void gather(Builder& builder, Algorithm algorithm, std::span<const Part> parts);
void scatter(Builder& builder, Algorithm algorithm, std::span<const Part> parts);
void all_to_all_directly(Builder& builder, std::span<const Part> sent,
                         std::span<const Part> received);
void all_to_all_by_doubling(Builder& builder, std::span<const Part> parts);

}  // namespace ferrule
