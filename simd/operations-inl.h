// The arithmetic, lane by lane. docs/numerics.md defines it.
#if defined(FERRULE_SIMD_OPERATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SIMD_OPERATIONS_INL_H
#undef FERRULE_SIMD_OPERATIONS_INL_H
#else
#define FERRULE_SIMD_OPERATIONS_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "simd/loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::simd::HWY_NAMESPACE {

/// `value`, rounded to the lane type, in every lane.
template <class V, class T>
HWY_INLINE V broadcast(T value) {
  return hn::Set(hn::DFromV<V>(), static_cast<hn::TFromV<V>>(value));
}

struct Sum {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::Add(left, right);
  }
};

struct Product {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::Mul(left, right);
  }
};

/// Multiplies the two bytes of each 16-bit lane separately, since x86 cannot multiply bytes.
struct BytePairProduct {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    const V high_byte = broadcast<V>(0xFF00);
    const V high = hn::Mul(hn::ShiftRight<8>(left), hn::And(right, high_byte));
    return hn::Or(high, hn::AndNot(high_byte, hn::Mul(left, right)));
  }
};

struct IntegerMin {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::Min(left, right);
  }
};

struct IntegerMax {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::Max(left, right);
  }
};

struct BitAnd {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::And(left, right);
  }
};

struct BitOr {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::Or(left, right);
  }
};

struct BitXor {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    return hn::Xor(left, right);
  }
};

/// The CPUs' own minimum instructions disagree on NaN and on zeros.
struct FloatMin {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars /*scalars*/) {
    // The two choices agree unless the operands are equal or unordered. Then the union of their
    // bits is -0 if either is -0, and a NaN if either is a NaN.
    return hn::Or(hn::IfThenElse(hn::Lt(left, right), left, right),
                  hn::IfThenElse(hn::Lt(right, left), right, left));
  }
};

struct FloatMax {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars scalars) {
    return hn::Neg(FloatMin::apply(hn::Neg(left), hn::Neg(right), scalars));
  }
};

struct SumOverPeers {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars scalars) {
    return hn::Div(hn::Add(left, right), broadcast<V>(scalars.peers()));
  }
};

struct RunningMean {
  template <class V>
  static HWY_INLINE V apply(V left, V right, Scalars scalars) {
    const V total = hn::Add(hn::Mul(left, broadcast<V>(scalars.left_peers)),
                            hn::Mul(right, broadcast<V>(scalars.right_peers)));
    return hn::Div(total, broadcast<V>(scalars.peers()));
  }
};

struct Scale {
  template <class V>
  static HWY_INLINE V apply(V left, V /*right*/, Scalars scalars) {
    return hn::Mul(left, broadcast<V>(scalars.factor.real));
  }
};

struct IntegerScale {
  template <class V>
  static HWY_INLINE V apply(V left, V /*right*/, Scalars scalars) {
    return hn::Mul(left, broadcast<V>(scalars.factor.whole));
  }
};

struct BytePairScale {
  template <class V>
  static HWY_INLINE V apply(V left, V /*right*/, Scalars scalars) {
    const V in_both_bytes = broadcast<V>((scalars.factor.whole & 0xFF) * 0x0101);
    return BytePairProduct::apply(left, in_both_bytes, scalars);
  }
};

/// The `Kernel` for the last step of an integer average. No target divides integer vectors, but
/// a float with more digits than `T` gives the same truncated quotient, and the compiler can
/// vectorise that over a block of fixed size.
template <class T>
void integer_sum_over_peers(Scalars scalars, std::byte* out, const std::byte* left,
                            const std::byte* right, std::size_t bytes) {
  using Unsigned = std::make_unsigned_t<T>;
  using Wide =
      std::conditional_t<sizeof(T) <= 2, float, std::conditional_t<sizeof(T) == 4, double, T>>;
  constexpr std::size_t count = block_bytes / sizeof(T);
  const auto peers = static_cast<Wide>(scalars.peers());
  for (std::size_t at = 0; at < bytes; at += block_bytes) {
    Unsigned lefts[count];
    Unsigned rights[count];
    T means[count];
    std::memcpy(lefts, left + at, block_bytes);
    std::memcpy(rights, right + at, block_bytes);
    for (std::size_t i = 0; i < count; ++i) {
      const auto sum = static_cast<T>(lefts[i] + rights[i]);
      means[i] = static_cast<T>(static_cast<Wide>(sum) / peers);
    }
    std::memcpy(out + at, means, block_bytes);
  }
}

}  // namespace ferrule::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
