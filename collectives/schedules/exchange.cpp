// An all-reduce that crosses between domains only once. Each domain reduces the part to one of its
// gates, every gate sends that to all the others, and each passes the total on in its own domain.
//
// Among D domains each sends D-1 times the part. For two that is the least possible, and for more
// it pays while the round trip matters more than the bytes.
#include "collectives/schedules/algorithms.h"

namespace ferrule {

/// Every gate reduces the same blocks in the same order, and so gets the same bits. In a quantised
/// call that includes its own block as the others decode it.
void all_reduce_by_exchange(Builder& builder, Trees& trees, int lane, Part part) {
  const Shape& shape = builder.shape;
  const auto& domains = shape.hierarchy->domains;
  const auto count = static_cast<int>(domains.size());
  const int home = shape.hierarchy->seats[shape.rank].domain;
  const Trees::Root gate{domains[home].gate(lane), lane};
  const Block result = Builder::output(part.offset, part.count);

  const Block ours = trees.reduce(gate, part, builder.for_sending(part.offset));
  if (gate.rank == shape.rank) {
    for (int distance = 1; distance < count; ++distance) {
      builder.send(ours, domains[(home + distance) % count].gate(lane));
    }
    const auto block_of = [&](int domain) {
      const Hierarchy::Domain& other = domains[domain];
      return domain == home ? ours : builder.receive(other.gate(lane), part.count, other.peers);
    };
    Block total = block_of(0);
    for (int domain = 1; domain < count; ++domain) {
      total = builder.reduce(total, block_of(domain), domain + 1 == count ? result : Block{});
    }
  }
  trees.replicate(gate, result);
}

}  // namespace ferrule
