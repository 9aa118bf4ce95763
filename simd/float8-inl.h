// The 8-bit floats, as formats in the sense of formats-inl.h.
#if defined(FERRULE_SIMD_FLOAT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_SIMD_FLOAT8_INL_H
#undef FERRULE_SIMD_FLOAT8_INL_H
#else
#define FERRULE_SIMD_FLOAT8_INL_H
#endif

#include <hwy/highway.h>

#include "simd/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::simd::HWY_NAMESPACE {

/// An 8-bit float, computed in float32. Each word holds four, and taking them in turn needs no
/// shuffles. Whatever is beyond `Largest` becomes that value, as it does in NCCL.
template <int FractionBits, int Bias, int Largest>
struct Float8Format {
  using Stored = Words;

  static constexpr int dropped_bits = 23 - FractionBits;
  static constexpr std::uint32_t sign_bit = 0x80000000;
  static constexpr std::uint32_t exponent_bits = 0x7F800000;
  static constexpr std::uint32_t rebias = (127 - Bias) << 23;
  static constexpr float min_normal = 1.0F / (1 << (Bias - 1));

  /// Converts the lowest byte of each word, and ignores the others.
  static HWY_INLINE hn::Vec<Floats> widen(hn::Vec<Words> bits) {
    const Floats floats;
    const Words words;
    const auto shifted = hn::ShiftLeft<dropped_bits>(hn::And(bits, hn::Set(words, 0x7F)));
    const auto normal = hn::BitCast(floats, hn::Add(shifted, hn::Set(words, rebias)));
    // A zero exponent was read with a leading one, which this takes out. It is the smaller of the
    // two readings for no other exponent.
    const auto subnormal = hn::Sub(hn::Add(normal, normal), hn::Set(floats, min_normal));
    // Beyond the largest value, both formats have a NaN wherever the fraction is not zero.
    const auto not_finite = hn::IfThenElseZero(hn::Gt(normal, hn::Set(floats, Largest)),
                                               hn::BitCast(floats, hn::Set(words, exponent_bits)));
    return hn::CopySignToAbs(hn::Or(hn::Min(normal, subnormal), not_finite),
                             hn::BitCast(floats, hn::ShiftLeft<24>(bits)));
  }

  /// Gives the highest byte of each word, and clears the others.
  static HWY_INLINE hn::Vec<Words> narrow(hn::Vec<Floats> value) {
    const Floats floats;
    const Words words;
    const auto magnitude = hn::Min(hn::Abs(value), hn::Set(floats, Largest));
    const auto power =
        hn::Max(hn::And(magnitude, hn::BitCast(floats, hn::Set(words, exponent_bits))),
                hn::Set(floats, min_normal));
    // The last place of this sum is worth as much as that of the result. So the addition rounds,
    // and leaves the significand in the low bits, where its leading one adds to the exponent.
    const auto significand = hn::Add(magnitude, hn::Mul(power, hn::Set(floats, 1 << dropped_bits)));
    const auto exponent = hn::ShiftRight<dropped_bits>(
        hn::Sub(hn::BitCast(words, power), hn::BitCast(words, hn::Set(floats, min_normal))));
    const auto bits =
        hn::OrAnd(hn::ShiftLeft<24>(hn::Add(exponent, hn::BitCast(words, significand))),
                  hn::BitCast(words, value), hn::Set(words, sign_bit));
    return hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(value)), hn::Set(words, 0x7F000000),
                          bits);
  }

  template <class Operation, class V>
  static HWY_INLINE V apply(V left, V right, Scalars scalars) {
    V result = hn::Zero(Words());
    // Unrolled, this would take much longer to compile.
#pragma GCC unroll 1
    for (int byte = 0; byte < 4; ++byte) {
      result = hn::Or(hn::ShiftRight<8>(result),
                      narrow(Operation::apply(widen(left), widen(right), scalars)));
      left = hn::ShiftRight<8>(left);
      right = hn::ShiftRight<8>(right);
    }
    return result;
  }
};

using Float8E4M3Format = Float8Format<3, 7, 448>;
using Float8E5M2Format = Float8Format<2, 15, 57344>;

}  // namespace ferrule::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
