#include "simd/factor.h"

#include <bit>
#include <cassert>
#include <cmath>
#include <cstring>
#include <limits>

namespace ferrule::simd {
namespace {

using enum DataType;

int fraction_bits_of(DataType type) {
  switch (type) {
    case float8_e5m2:
      return 2;
    case float8_e4m3:
      return 3;
    case bfloat16:
      return 7;
    case float16:
      return 10;
    default:
      return 23;
  }
}

/// This takes the fields apart even for float32, whose subnormals the CPU's own conversion would
/// lose on a thread that flushes to zero.
double widen(DataType type, std::uint64_t bits) {
  using Limits = std::numeric_limits<double>;
  const int fraction_bits = fraction_bits_of(type);
  const std::uint64_t sign_bit = std::uint64_t{1} << (8 * size_of(type) - 1);
  const std::uint64_t leading_one = std::uint64_t{1} << fraction_bits;
  const std::uint64_t fraction = bits % leading_one;
  const auto exponent = static_cast<int>(bits % sign_bit / leading_one);
  const auto top_exponent = static_cast<int>(sign_bit / leading_one - 1);
  const double sign = bits < sign_bit ? 1 : -1;
  // E4M3 has numbers with the top exponent too, and keeps only the last fraction for its NaN.
  if (exponent == top_exponent && (type != float8_e4m3 || fraction == leading_one - 1)) {
    return fraction == 0 ? sign * Limits::infinity() : Limits::quiet_NaN();
  }
  const auto significand = static_cast<std::int32_t>(fraction + (exponent > 0 ? leading_one : 0));
  const int bias = top_exponent / 2;
  return sign * std::ldexp(significand, (exponent > 0 ? exponent : 1) - bias - fraction_bits);
}

}  // namespace

Factor Factor::of(DataType type, double value) {
  assert(can_scale(type, value));
  if (is_floating(type)) return {.real = value};
  const auto magnitude = static_cast<std::uint64_t>(std::fabs(value));
  return {.whole = value < 0 ? -magnitude : magnitude};
}

Factor Factor::read(DataType type, const void* element) {
  static_assert(std::endian::native == std::endian::little);
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, size_of(type));
  if (!is_floating(type)) return {.whole = bits};
  return {.real = type == float64 ? std::bit_cast<double>(bits) : widen(type, bits)};
}

bool can_scale(DataType type, double value) {
  if (is_floating(type)) return true;
  const bool is_signed = type == int8 || type == int16 || type == int32 || type == int64;
  const double end = std::ldexp(1.0, static_cast<int>(8 * size_of(type)) - (is_signed ? 1 : 0));
  return value == std::trunc(value) && value >= (is_signed ? -end : 0) && value < end;
}

}  // namespace ferrule::simd
