// With one tree for each of P parts of n elements in all, a rank sends n(P-1)/P whatever the form:
//
//   ring      a chain along the ring       P-1 hops       2 links
//   halving   a binomial tree              log2 P hops    2 log2 P links, for any P
//   direct    a star                       1 hop          P-1 links
//
// `tree` is the binomial form with the whole buffer as one part. A `hierarchical` tree is three of
// these, one on top of the other: over the ranks of each host, over the hosts of each site, and
// over the sites. So only one of its edges leads from a host or a site toward the root.
#include "collectives/schedules/trees.h"

#include <algorithm>
#include <bit>

namespace ferrule {

void Trees::Circle::add(int rank, int peers) {
  ranks_.push_back(rank);
  peers_before_.push_back(peers_before_.back() + peers);
}

Trees::Branch Trees::Circle::branch(int position, int first, int count) const {
  const auto size = static_cast<int>(ranks_.size());
  const int start = (first + size) % size;
  const int wrapped = std::max(start + count - size, 0);
  return {ranks_[(position + size) % size],
          peers_before_[start + count - wrapped] - peers_before_[start] + peers_before_[wrapped]};
}

/// A chain grows from its root in `direction`, so that data always flows forward.
void Trees::Circle::connect(Algorithm form, int root, int here, int direction,
                            Neighbours& result) const {
  const auto size = static_cast<int>(ranks_.size());
  const auto along = [&](int steps) { return ranks_[(here + steps + size) % size]; };
  if (form == Algorithm::ring) {
    const int depth = ((here - root) * direction + size) % size;
    const int below = size - depth - 1;
    if (depth > 0) result.parent = along(-direction);
    if (below == 0) return;
    result.children.push_back(
        branch(here + direction, direction > 0 ? here + 1 : here - below, below));
  } else if (form == Algorithm::direct) {
    if (here != root) result.parent = ranks_[root];
    for (int distance = 1; here == root && distance < size; ++distance) {
      result.children.push_back(branch(here + distance, here + distance, 1));
    }
  } else {
    const int index = (here - root + size) % size;
    int bit = 1;
    for (; bit < size && (index & bit) == 0; bit *= 2) {
      const int below = std::min(bit, size - index - bit);
      if (below > 0) result.children.push_back(branch(here + bit, here + bit, below));
    }
    if (index > 0) result.parent = along(-bit);
  }
}

Trees::Trees(Builder& builder, Algorithm algorithm, Extent extent)
    : builder_(builder), algorithm_(algorithm), extent_(extent) {
  const Shape& shape = builder.shape;
  if (algorithm == Algorithm::hierarchical) {
    arrangement_ = arrange(shape);
    return;
  }
  positions_.resize(shape.peers);
  for (int position = 0; position < shape.peers; ++position) {
    const int rank = algorithm == Algorithm::ring ? shape.ring[position] : position;
    everyone_.add(rank, 1);
    positions_[rank] = position;
  }
}

Trees::Neighbours Trees::neighbours(Root root, int ring_direction) const {
  if (algorithm_ == Algorithm::hierarchical) return neighbours_by_level(root, ring_direction);
  Neighbours result;
  everyone_.connect(algorithm_, positions_[root.rank], positions_[builder_.shape.rank],
                    ring_direction, result);
  return result;
}

/// A domain's tree grows from its gate, or from the root if that is there. The gate then has the
/// other domains behind it.
Trees::Neighbours Trees::neighbours_by_level(Root root, int ring_direction) const {
  const Shape& shape = builder_.shape;
  const std::vector<Hierarchy::Seat>& seats = shape.hierarchy->seats;
  const std::vector<Hierarchy::Domain>& domains = shape.hierarchy->domains;
  const Hierarchy::Seat& seat = seats[shape.rank];
  const Hierarchy::Domain& home = domains[seat.domain];
  const int lane = root.lane.value_or(seats[root.rank].lane % arrangement_.lanes);
  const int gate = home.gate(lane);
  const bool has_root = seats[root.rank].domain == seat.domain;
  const bool goes_abroad = extent_ == Extent::group;
  const int behind_gate = has_root && goes_abroad ? shape.peers - home.peers : 0;
  const int head = has_root ? root.rank : gate;
  const auto speaker_of = [&](int host) {
    const std::vector<int>& ranks = home.hosts[host];
    return host == seats[head].host ? head : ranks[lane % std::ssize(ranks)];
  };

  Neighbours result;
  Circle housemates;
  for (const int rank : home.hosts[seat.host]) {
    housemates.add(rank, 1 + (rank == gate ? behind_gate : 0));
  }
  const int speaker = speaker_of(seat.host);
  housemates.connect(arrangement_.inner, seats[speaker].place, seat.place, ring_direction, result);
  if (shape.rank == speaker) {
    Circle speakers;
    for (int host = 0; host < std::ssize(home.hosts); ++host) {
      speakers.add(speaker_of(host), static_cast<int>(home.hosts[host].size()) +
                                         (host == seats[gate].host ? behind_gate : 0));
    }
    speakers.connect(arrangement_.inner, seats[head].host, seat.host, ring_direction, result);
  }
  if (shape.rank == gate && goes_abroad) {
    Circle gates;
    for (const Hierarchy::Domain& domain : domains) gates.add(domain.gate(lane), domain.peers);
    gates.connect(arrangement_.outer, seats[root.rank].domain, seat.domain, ring_direction, result);
  }
  return result;
}

Block Trees::reduce(Root root, Part part, const Block& target) {
  const auto [parent, children] = neighbours(root, -1);
  const bool encodes = parent >= 0 && builder_.encodes_for(parent);
  const Block last = parent < 0 ? target : encodes ? builder_.for_sending(part.offset) : Block{};
  Block partial = builder_.input(part.offset, part.count);
  for (const Branch& child : children) {
    partial =
        builder_.reduce(partial, builder_.receive_partial(child.rank, part.count, child.peers),
                        &child == &children.back() ? last : Block{});
  }
  if (parent >= 0) {
    builder_.send(encodes ? builder_.sendable(partial, part.offset) : partial, parent);
  } else if (children.empty()) {
    partial = builder_.copy(partial, target);
  }
  return partial;
}

/// A block that is encoded for any rank goes to all in that form, which loses nothing more.
Block Trees::send_down(const Neighbours& around, const Block& source, std::size_t count,
                       const Block& target) {
  const Block block = around.parent < 0 ? builder_.sendable(source, source.offset)
                                        : builder_.receive(around.parent, count, 1, target);
  for (auto child = around.children.rbegin(); child != around.children.rend(); ++child) {
    builder_.send(block, child->rank);
  }
  return block;
}

void Trees::broadcast(Root root, const Block& source, const Block& target) {
  const Neighbours around = neighbours(root, 1);
  const Shape& shape = builder_.shape;
  const bool through_scratch =
      shape.quantized || (shape.forwards_from_scratch && !around.children.empty());
  const Block block = send_down(around, source, target.count, through_scratch ? Block{} : target);
  // The root too takes the decoded values, so that all have the same bits.
  if (around.parent < 0 || through_scratch) builder_.copy(block, target);
}

Block Trees::pass_on(Root root, const Block& source, std::size_t count) {
  return send_down(neighbours(root, 1), source, count, {});
}

void Trees::replicate(Root root, const Block& block) {
  const auto [parent, children] = neighbours(root, 1);
  if (parent >= 0) builder_.receive(parent, block.count, 1, block);
  for (const Branch& child : children) builder_.send(block, child.rank);
}

std::size_t width_of(const Hierarchy& hierarchy, const Arrangement& arrangement, std::size_t trees,
                     std::size_t trees_per_domain) {
  const auto children = [](Algorithm form, int peers) -> std::size_t {
    const auto others = static_cast<std::size_t>(peers - 1);
    if (form == Algorithm::ring) return 1;
    return form == Algorithm::direct ? others : std::bit_width(others);
  };
  const auto lanes = static_cast<std::size_t>(arrangement.lanes);
  const std::size_t outer =
      std::max(trees, trees_per_domain * children(arrangement.outer, hierarchy.top().units));
  const std::size_t inner = std::max(
      trees, (trees + lanes - 1) / lanes * children(arrangement.inner, hierarchy.top().most_peers));
  // Distant ranks send ahead, so if both levels have those, their blocks pile up together.
  const bool both_are_distant = hierarchy.sites.units > 1 && hierarchy.hosts.distance.is_long();
  return both_are_distant ? outer + inner : std::max(outer, inner);
}

}  // namespace ferrule
