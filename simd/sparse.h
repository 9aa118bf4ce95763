// The sparse codec, fused with the arithmetic around it.
#pragma once

#include "simd/quantize.h"
#include "simd/sparsity.h"

namespace ferrule::simd {

/// As the dense `transcode`, with `Form::wire` in the sparse format. It only sums or averages, and
/// ignores `codec`, `noise` and `residual_unit`. At most one side is encoded: `out`, or operands.
void transcode(const Transcoding& work, Sparsity sparsity, std::size_t count);

}  // namespace ferrule::simd
