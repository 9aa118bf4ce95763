// The inner loops, chosen for this CPU. They leave partial blocks and the floating-point mode to
// reduce.cpp, so that this code is compiled once and not once per kernel and target.
#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/reduce.h"

namespace ferrule::simd {

/// A cache line, and a whole number of vectors on every target.
inline constexpr std::size_t block_bytes = 64;

/// The operands that are the same for every element.
struct Scalars {
  std::uint32_t left_peers = 1;
  std::uint32_t right_peers = 1;
  Factor factor{};

  constexpr std::int64_t peers() const { return std::int64_t{left_peers} + right_peers; }
};

/// `bytes` is a multiple of `block_bytes`. The pointers may have any alignment.
using Kernel = void (*)(Scalars scalars, std::byte* out, const std::byte* left,
                        const std::byte* right, std::size_t bytes);

/// Null unless `supports(reduction.type, reduction.op)`.
Kernel reduce_kernel(const Reduction& reduction);

/// Multiplies `left` by the factor and ignores `right`.
Kernel scale_kernel(DataType type);

/// Copies with non-temporal stores. `out` and `bytes` are multiples of `block_bytes`.
void stream_blocks(std::byte* out, const std::byte* in, std::size_t bytes);

}  // namespace ferrule::simd
