// Element-wise kernels. Each gives the same bits on every CPU and in every floating-point mode,
// and takes any length and alignment. docs/numerics.md defines the arithmetic.
#pragma once

#include <ferrule/types.h>

#include <cstddef>
#include <cstdint>

#include "simd/factor.h"

namespace ferrule::simd {

/// One combination of two partial results.
struct Reduction {
  DataType type = DataType::float32;
  Op op = Op::sum;
  /// How many peers' inputs each operand already holds, and whether the two hold all of them.
  /// Only `avg` looks at these: float16 and the 8-bit floats keep a running mean, so that they
  /// cannot overflow. The other types keep a sum and divide in the last combination.
  std::uint32_t left_peers = 1;
  std::uint32_t right_peers = 1;
  bool last = true;
};

/// Whether `op` is defined on `type`. The kernels require it.
constexpr bool supports(DataType type, Op op) {
  return op < Op::bit_and || op == Op::premul_sum || !is_floating(type);
}

/// `out = left op right`, where `premul_sum` adds. `out` may be either operand, or disjoint.
void reduce(const Reduction& reduction, void* out, const void* left, const void* right,
            std::size_t count);

/// `out = in * factor`, which wraps for integers. `out` may be `in`, or disjoint.
void scale(DataType type, void* out, const void* in, Factor factor, std::size_t count);

/// A memcpy that keeps the destination out of the cache, for bytes that will rarely be read.
void copy_past_cache(void* out, const void* in, std::size_t bytes);

}  // namespace ferrule::simd
