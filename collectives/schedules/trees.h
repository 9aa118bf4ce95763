#pragma once

#include <optional>
#include <vector>

#include "collectives/schedules/schedule.h"

namespace ferrule {

/// Moves one block to or from a root along a spanning tree. Most collectives are one such tree, or
/// one for each rank's part, and the algorithm is the tree's form (see trees.cpp).
class Trees {
 public:
  /// Which ranks a hierarchical tree spans.
  enum class Extent : std::uint8_t { group, own_domain };

  struct Root {
    int rank;
    /// In a hierarchical tree, it selects the rank that speaks for each other host and site. The
    /// default follows from the root's seat.
    std::optional<int> lane{};
  };

  Trees(Builder& builder, Algorithm algorithm, Extent extent = Extent::group);

  /// The root reduces `part` of all inputs into `target`, which is returned there.
  Block reduce(Root root, Part part, const Block& target);
  /// The root's `source` reaches `target` on every rank.
  void broadcast(Root root, const Block& source, const Block& target);
  /// The root's `source`, of `count` elements, reaches a scratch block on every other rank.
  /// Returns where this rank has it, in the form in which it was sent.
  Block pass_on(Root root, const Block& source, std::size_t count);
  /// `broadcast` for a block that the root has in its output, which is never encoded.
  void replicate(Root root, const Block& block);

 private:
  struct Branch {
    int rank;
    int peers;  ///< In its subtree.
  };
  struct Neighbours {
    int parent = -1;
    std::vector<Branch> children;  ///< The nearest level first, and in it the smallest subtree.
  };

  /// Some ranks in a circle, each of which speaks for a number of peers.
  class Circle {
   public:
    void add(int rank, int peers);
    /// Adds what a tree of that form over the circle joins to the rank at position `here`.
    void connect(Algorithm form, int root, int here, int direction, Neighbours& result) const;

   private:
    /// The rank at `position`, with the peers of `count` positions from `first` on.
    [[nodiscard]] Branch branch(int position, int first, int count) const;

    std::vector<int> ranks_;
    std::vector<int> peers_before_{0};
  };

  [[nodiscard]] Neighbours neighbours(Root root, int ring_direction) const;
  Block send_down(const Neighbours& around, const Block& source, std::size_t count,
                  const Block& target);
  [[nodiscard]] Neighbours neighbours_by_level(Root root, int ring_direction) const;

  Builder& builder_;
  Algorithm algorithm_;
  Extent extent_;
  Arrangement arrangement_;     // Of hierarchical trees.
  Circle everyone_;             // For the others,
  std::vector<int> positions_;  // with the position of each rank.
};

/// About how many blocks a gate may hold at once, if it reduces along so many hierarchical trees,
/// of which up to `trees_per_domain` have their roots in one domain.
std::size_t width_of(const Hierarchy& hierarchy, const Arrangement& arrangement, std::size_t trees,
                     std::size_t trees_per_domain);

}  // namespace ferrule
