// A sparse all-reduce. Each rank encodes its input once, that block reaches every other rank along
// a tree, and each rank adds up all the blocks itself. It moves what an all-gather of them would.
//
// A sum of sparse blocks has more values than any of them, so encoding it again at a hop, as the
// dense codecs do, would drop most of it.
#include "collectives/schedules/algorithms.h"

namespace ferrule {

/// Every rank adds the blocks in the order of their ranks, and so gets the same bits.
void all_reduce_by_gathering(Builder& builder, Trees& trees, Part part) {
  const Shape& shape = builder.shape;
  const Block result = Builder::output(part.offset, part.count);
  const Block own = builder.sendable(builder.input(part.offset, part.count), part.offset);
  Block total = trees.pass_on({0}, own, part.count);
  for (int rank = 1; rank < shape.peers; ++rank) {
    total = builder.reduce(total, trees.pass_on({rank}, own, part.count),
                           rank + 1 == shape.peers ? result : Block{});
  }
  if (shape.peers == 1) builder.copy(total, result);
}

}  // namespace ferrule
