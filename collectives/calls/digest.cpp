#include "collectives/calls/digest.h"

// Inlined, since a call would cost as much as hashing these few words.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ferrule {

std::uint64_t digest_of(std::span<const std::uint64_t> words, std::uint64_t seed) {
  return XXH3_64bits_withSeed(words.data(), words.size_bytes(), seed);
}

}  // namespace ferrule
