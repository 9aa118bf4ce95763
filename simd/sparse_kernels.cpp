// Highway includes this file once per target.
#include "simd/sparse_kernels.h"

#include "simd/sparsity.h"
#include "simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/sparse_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::simd::HWY_NAMESPACE {
namespace {

using Integers = hn::RebindToSigned<Floats>;
constexpr std::size_t lanes = hn::MaxLanes(Floats());
static_assert(lanes <= 16, "a mask must fit two bytes");

/// Every target compares signed integers in one instruction.
HWY_INLINE hn::Mask<Integers> is_at_least(const float* values, std::uint32_t threshold) {
  const auto magnitudes = hn::BitCast(Integers(), hn::Abs(hn::LoadU(Floats(), values)));
  return hn::Gt(magnitudes, hn::Set(Integers(), static_cast<std::int32_t>(threshold - 1)));
}

std::size_t count_at_least(const float* values, std::uint32_t threshold) {
  const Integers integers;
  const auto minus_one_at = [&](std::size_t index) HWY_ATTR {
    return hn::VecFromMask(integers, is_at_least(values + index, threshold));
  };
  auto counts = hn::Zero(integers);
  for (std::size_t index = 0; index < chunk_values; index += 4 * lanes) {
    const auto first = hn::Add(minus_one_at(index), minus_one_at(index + lanes));
    const auto second = hn::Add(minus_one_at(index + 2 * lanes), minus_one_at(index + 3 * lanes));
    counts = hn::Sub(counts, hn::Add(first, second));
  }
  return static_cast<std::size_t>(hn::GetLane(hn::SumOfLanes(integers, counts)));
}

/// Few values are found, so it gathers the marks of many before it looks at any.
std::size_t find_at_least(std::uint32_t* indices, const float* values, std::uint32_t threshold) {
  std::size_t found = 0;
  for (std::uint32_t first = 0; first < chunk_values; first += 64) {
    std::uint64_t marks = 0;
    for (std::size_t offset = 0; offset < 64; offset += lanes) {
      std::uint8_t bytes[8] = {};
      hn::StoreMaskBits(Integers(), is_at_least(values + first + offset, threshold), bytes);
      marks |= (bytes[0] | std::uint64_t{bytes[1]} << 8) << offset;
    }
    for (; marks != 0; marks &= marks - 1) indices[found++] = first + std::countr_zero(marks);
  }
  return found;
}

void add(float* out, const std::byte* left, const std::byte* right) {
  for (std::size_t index = 0; index < chunk_values; index += lanes) {
    const std::size_t at = index * sizeof(float);
    hn::StoreU(hn::Add(load(Floats(), left + at), load(Floats(), right + at)), Floats(),
               out + index);
  }
}

const SparseKernels* sparse_kernel_table() {
  static constexpr SparseKernels table{count_at_least, find_at_least, add};
  return &table;
}

}  // namespace
}  // namespace ferrule::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::simd {

HWY_EXPORT(sparse_kernel_table);

const SparseKernels& sparse_kernels() { return *HWY_DYNAMIC_DISPATCH(sparse_kernel_table)(); }

}  // namespace ferrule::simd
#endif
