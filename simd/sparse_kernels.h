// The inner loops of the sparse codec, chosen for this CPU. Each works on one whole chunk.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule::simd {

/// A `threshold` is the bits of a positive float32, and is compared with those of each magnitude.
struct SparseKernels {
  std::size_t (*count_at_least)(const float* values, std::uint32_t threshold);
  /// Writes their indices in order, and returns their number.
  std::size_t (*find_at_least)(std::uint32_t* indices, const float* values,
                               std::uint32_t threshold);
  /// The operands are float32 at any alignment, and may be `out`.
  void (*add)(float* out, const std::byte* left, const std::byte* right);
};

const SparseKernels& sparse_kernels();

}  // namespace ferrule::simd
