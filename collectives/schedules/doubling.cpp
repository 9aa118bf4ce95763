// In round k each rank talks to one that is 2^k away: log2 P hops, each with the whole buffer.
#include <algorithm>
#include <bit>

#include "collectives/schedules/algorithms.h"

namespace ferrule {

/// Ranks beyond the largest power of two hand their input to a partner first, and get the result
/// from it last. Both sides of an exchange put the lower ranks on the left, and so get the same
/// bits.
void all_reduce_by_doubling(Builder& builder, Part part) {
  const Shape& shape = builder.shape;
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(shape.peers)));
  const int extra = shape.peers - core;
  const Block result = Builder::output(part.offset, part.count);
  Block partial = builder.input(part.offset, part.count);
  if (shape.rank >= core) {
    builder.send(partial, shape.rank - core);
    builder.receive(shape.rank - core, part.count, shape.peers, result);
    return;
  }
  if (shape.rank < extra) {
    partial = builder.reduce(partial, builder.receive(shape.rank + core, part.count, 1));
  }
  for (int bit = 1; bit < core; bit *= 2) {
    const int partner = shape.rank ^ bit;
    const int partners_first = partner / bit * bit;
    const int behind_partner = bit + std::clamp(extra - partners_first, 0, bit);
    builder.send(partial, partner);
    const Block theirs = builder.receive(partner, part.count, behind_partner);
    const Block target = 2 * bit == core ? result : Block{};
    partial = shape.rank < partner ? builder.reduce(partial, theirs, target)
                                   : builder.reduce(theirs, partial, target);
  }
  if (core == 1) builder.copy(partial, result);
  if (shape.rank < extra) builder.send(result, shape.rank + core);
}

/// The blocks are empty; reducing them only makes each round wait for the one before.
void barrier_by_dissemination(Builder& builder) {
  Block arrived = builder.input(0, 0);
  for (int distance = 1; distance < builder.shape.peers; distance *= 2) {
    builder.send(arrived, builder.ahead(distance));
    arrived = builder.reduce(arrived, builder.receive(builder.ahead(-distance), 0, 1));
  }
}

}  // namespace ferrule
