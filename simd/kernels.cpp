// Picks the kernel for a type and an operator. Highway includes this file once per target.
#include "simd/kernels.h"

#include "simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/float8-inl.h"
#include "simd/formats-inl.h"
#include "simd/loop-inl.h"
#include "simd/operations-inl.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "The kernels need IEEE 754 arithmetic: compile them with -fno-fast-math"
#endif

HWY_BEFORE_NAMESPACE();
namespace ferrule::simd::HWY_NAMESPACE {
namespace {

// Wrapping arithmetic ignores the sign, and bit operations the width too, so types share kernels.
template <class T>
Kernel integer_kernel(const Reduction& reduction) {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  using Bits = Native<std::uint64_t>;
  switch (reduction.op) {
    case Op::sum:
    case Op::premul_sum:
      return for_each_vector<Wrapping, Sum>;
    case Op::avg:
      return reduction.last ? integer_sum_over_peers<T> : for_each_vector<Wrapping, Sum>;
    case Op::prod:
      if constexpr (sizeof(T) == 1) {
        return for_each_vector<Native<std::uint16_t>, BytePairProduct>;
      } else {
        return for_each_vector<Wrapping, Product>;
      }
    case Op::min:
      return for_each_vector<Native<T>, IntegerMin>;
    case Op::max:
      return for_each_vector<Native<T>, IntegerMax>;
    case Op::bit_and:
      return for_each_vector<Bits, BitAnd>;
    case Op::bit_or:
      return for_each_vector<Bits, BitOr>;
    case Op::bit_xor:
      return for_each_vector<Bits, BitXor>;
    default:
      return nullptr;
  }
}

/// A sum of ordinary values can overflow these formats.
template <class Format>
constexpr bool keeps_running_mean =
    std::is_same_v<Format, Float16Format> || std::is_same_v<Format, Float8E4M3Format> ||
    std::is_same_v<Format, Float8E5M2Format>;

template <class Format>
Kernel float_kernel(const Reduction& reduction) {
  switch (reduction.op) {
    case Op::sum:
    case Op::premul_sum:
      return for_each_vector<Format, Sum>;
    case Op::avg:
      if constexpr (keeps_running_mean<Format>) {
        return for_each_vector<Format, RunningMean>;
      } else {
        return reduction.last ? for_each_vector<Format, SumOverPeers>
                              : for_each_vector<Format, Sum>;
      }
    case Op::prod:
      return for_each_vector<Format, Product>;
    case Op::min:
      return for_each_vector<Format, FloatMin>;
    case Op::max:
      return for_each_vector<Format, FloatMax>;
    default:
      return nullptr;
  }
}

Kernel reduce_kernel(const Reduction& reduction) {
  switch (reduction.type) {
    case DataType::int8:
      return integer_kernel<std::int8_t>(reduction);
    case DataType::uint8:
      return integer_kernel<std::uint8_t>(reduction);
    case DataType::int16:
      return integer_kernel<std::int16_t>(reduction);
    case DataType::uint16:
      return integer_kernel<std::uint16_t>(reduction);
    case DataType::int32:
      return integer_kernel<std::int32_t>(reduction);
    case DataType::uint32:
      return integer_kernel<std::uint32_t>(reduction);
    case DataType::int64:
      return integer_kernel<std::int64_t>(reduction);
    case DataType::uint64:
      return integer_kernel<std::uint64_t>(reduction);
    case DataType::float16:
      return float_kernel<Float16Format>(reduction);
    case DataType::bfloat16:
      return float_kernel<BFloat16Format>(reduction);
    case DataType::float32:
      return float_kernel<Native<float>>(reduction);
    case DataType::float64:
      return float_kernel<Native<double>>(reduction);
    case DataType::float8_e4m3:
      return float_kernel<Float8E4M3Format>(reduction);
    case DataType::float8_e5m2:
      return float_kernel<Float8E5M2Format>(reduction);
  }
  return nullptr;
}

Kernel scale_kernel(DataType type) {
  switch (type) {
    case DataType::int8:
    case DataType::uint8:
      return for_each_vector<Native<std::uint16_t>, BytePairScale>;
    case DataType::int16:
    case DataType::uint16:
      return for_each_vector<Native<std::uint16_t>, IntegerScale>;
    case DataType::int32:
    case DataType::uint32:
      return for_each_vector<Native<std::uint32_t>, IntegerScale>;
    case DataType::int64:
    case DataType::uint64:
      return for_each_vector<Native<std::uint64_t>, IntegerScale>;
    case DataType::float16:
      return for_each_vector<Float16Format, Scale>;
    case DataType::bfloat16:
      return for_each_vector<BFloat16Format, Scale>;
    case DataType::float32:
      return for_each_vector<Native<float>, Scale>;
    case DataType::float64:
      return for_each_vector<Native<double>, Scale>;
    case DataType::float8_e4m3:
      return for_each_vector<Float8E4M3Format, Scale>;
    case DataType::float8_e5m2:
      return for_each_vector<Float8E5M2Format, Scale>;
  }
  return nullptr;
}

}  // namespace
}  // namespace ferrule::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::simd {

HWY_EXPORT(reduce_kernel);
HWY_EXPORT(scale_kernel);
HWY_EXPORT(stream_blocks);

Kernel reduce_kernel(const Reduction& reduction) {
  return HWY_DYNAMIC_DISPATCH(reduce_kernel)(reduction);
}

Kernel scale_kernel(DataType type) { return HWY_DYNAMIC_DISPATCH(scale_kernel)(type); }

void stream_blocks(std::byte* out, const std::byte* in, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(stream_blocks)(out, in, bytes);
}

}  // namespace ferrule::simd
#endif
