#include "simd/hash.h"

#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
// Replaces the call below by one that uses the widest vectors of this CPU. Not every build of
// xxHash has it.
#include <xxh_x86dispatch.h>
#endif

namespace ferrule::simd {

Hash hash_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

}  // namespace ferrule::simd
