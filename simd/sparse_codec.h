// One chunk of float32 to the sparse format, and back. The caller sets the floating-point mode.
#pragma once

#include "simd/sparsity.h"

namespace ferrule::simd {

/// `values` is a whole chunk, with zeros behind the first `count`. It is left with what the
/// encoding has lost.
void encode_chunk(Sparsity sparsity, std::byte* wire, float* values, std::size_t count);

/// Adds the kept values to the `count` float32 at `values`. Whatever `wire` holds, it writes
/// nowhere else.
void add_chunk(Sparsity sparsity, std::byte* values, const std::byte* wire, std::size_t count);

/// Whether `wire` is the encoding of `count` values, in any number of chunks: no chunk keeps too
/// many, and the indices of each rise and lie within it.
bool has_valid_indices(Sparsity sparsity, const std::byte* wire, std::size_t count);

}  // namespace ferrule::simd
