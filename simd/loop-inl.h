// The loops over memory. Like every -inl.h file, this is compiled once per Highway target.
#if defined(FERRULE_SIMD_LOOP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SIMD_LOOP_INL_H
#undef FERRULE_SIMD_LOOP_INL_H
#else
#define FERRULE_SIMD_LOOP_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstring>

#include "simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
constexpr std::size_t vector_bytes = hn::MaxLanes(D()) * sizeof(hn::TFromD<D>);

// Vectors move as bytes, because an element need not be aligned to its own size.
template <class D>
HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
#if HWY_TARGET == HWY_SCALAR
  hn::TFromD<D> lane;
  std::memcpy(&lane, from, sizeof lane);
  return hn::Set(d, lane);
#else
  const hn::Repartition<std::uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
#endif
}

template <class D>
HWY_INLINE void store(D /*d*/, std::byte* to, hn::Vec<D> value) {
#if HWY_TARGET == HWY_SCALAR
  const hn::TFromD<D> lane = hn::GetLane(value);
  std::memcpy(to, &lane, sizeof lane);
#else
  const hn::Repartition<std::uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, value), bytes, reinterpret_cast<std::uint8_t*>(to));
#endif
}

// A page ahead, because hardware prefetchers stop at the end of one, and the longer kernels fill
// the instruction window before they have enough loads in flight.
constexpr std::size_t prefetch_bytes = 4096;

/// The `Kernel` that applies `Operation` to elements stored as `Format`.
template <class Format, class Operation>
void for_each_vector(Scalars scalars, std::byte* out, const std::byte* left, const std::byte* right,
                     std::size_t bytes) {
  using D = typename Format::Stored;
  static_assert(block_bytes % vector_bytes<D> == 0);
  const D d;
  for (std::size_t block = 0; block < bytes; block += block_bytes) {
    if (block + prefetch_bytes < bytes) {
      hwy::Prefetch(left + block + prefetch_bytes);
      hwy::Prefetch(right + block + prefetch_bytes);
      if (out != left) hwy::Prefetch(out + block + prefetch_bytes);
    }
    for (std::size_t offset = 0; offset < block_bytes; offset += vector_bytes<D>) {
      const std::size_t at = block + offset;
      store(d, out + at,
            Format::template apply<Operation>(load(d, left + at), load(d, right + at), scalars));
    }
  }
}

inline void stream_blocks(std::byte* out, const std::byte* in, std::size_t bytes) {
  using D = hn::ScalableTag<std::uint64_t>;
  const D d;
#if HWY_TARGET == HWY_NEON
  // Highway's `Stream` is an ordinary store here. The usual barriers order `stnp`.
  for (std::size_t at = 0; at < bytes; at += 2 * vector_bytes<D>) {
    asm volatile("stnp %q1, %q2, [%0]"
                 :
                 : "r"(out + at), "w"(load(d, in + at).raw),
                   "w"(load(d, in + at + vector_bytes<D>).raw)
                 : "memory");
  }
#else
  for (std::size_t at = 0; at < bytes; at += vector_bytes<D>) {
    hn::Stream(load(d, in + at), d, reinterpret_cast<std::uint64_t*>(out + at));
  }
  // On x86 not even a releasing store waits for non-temporal ones.
  hwy::FlushStream();
#endif
}

}  // namespace ferrule::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
