#include "tests/simd/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

namespace ferrule::simd::reference {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

// A 16-bit float's layout.
struct Layout {
  int fraction_bits;
  int min_exponent;
  Bits infinity;
  Bits nan;
};

Layout layout_of(DataType type) {
  return type == DataType::float16 ? Layout{10, -14, 0x7C00, 0x7E00}
                                   : Layout{7, -126, 0x7F80, 0x7FC0};
}

Bits encode_16(const Layout& layout, double value) {
  if (std::isnan(value)) return layout.nan;
  const Bits sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | layout.infinity;
  if (value == 0) return sign;
  const int exponent = std::max(std::ilogb(value), layout.min_exponent);
  const double steps = std::rint(std::ldexp(std::fabs(value), layout.fraction_bits - exponent));
  const Bits binade = static_cast<Bits>(exponent - layout.min_exponent) << layout.fraction_bits;
  return sign | std::min(binade + static_cast<Bits>(steps), layout.infinity);
}

double decode_16(const Layout& layout, Bits bits) {
  const Bits magnitude = bits & 0x7FFF;
  const double sign = bits == magnitude ? 1 : -1;
  if (magnitude > layout.infinity) return not_a_number;
  if (magnitude == layout.infinity) return sign * std::numeric_limits<double>::infinity();
  const int binade = std::max(static_cast<int>(magnitude >> layout.fraction_bits) - 1, 0);
  const Bits steps = magnitude - (static_cast<Bits>(binade) << layout.fraction_bits);
  return sign * std::ldexp(static_cast<double>(steps),
                           layout.min_exponent + binade - layout.fraction_bits);
}

double decode_8(DataType type, Bits bits) {
  if (type == DataType::float8_e5m2) return decode_16(layout_of(DataType::float16), bits << 8);
  if (bits % 128 == 127) return not_a_number;
  const auto exponent = static_cast<int>(bits % 128 / 8);
  const double fraction = static_cast<double>(bits % 8) / 8;
  const double value = exponent == 0 ? fraction / 64 : std::ldexp(1 + fraction, exponent - 7);
  return bits < 128 ? value : -value;
}

/// The points halfway between each finite value and the next, from zero up.
std::vector<double> ties_of(DataType type) {
  std::vector<double> ties;
  for (Bits bits = 1; std::isfinite(decode_8(type, bits)); ++bits) {
    ties.push_back((decode_8(type, bits - 1) + decode_8(type, bits)) / 2);
  }
  return ties;
}

/// Finds the nearest finite value.
Bits encode_8(DataType type, double value) {
  if (std::isnan(value)) return 0x7F;
  static const std::vector<double> ties_of_e4m3 = ties_of(DataType::float8_e4m3);
  static const std::vector<double> ties_of_e5m2 = ties_of(DataType::float8_e5m2);
  const std::vector<double>& ties = type == DataType::float8_e4m3 ? ties_of_e4m3 : ties_of_e5m2;
  const auto next = std::lower_bound(ties.begin(), ties.end(), std::fabs(value));
  auto bits = static_cast<Bits>(next - ties.begin());
  if (next != ties.end() && *next == std::fabs(value)) bits += bits % 2;
  return std::signbit(value) ? bits + 128 : bits;
}

template <class Real>
double reduce_reals(const Reduction& reduction, Real left, Real right) {
  if (std::isnan(left) || std::isnan(right)) return not_a_number;
  const bool left_is_lower = left == right ? std::signbit(left) : left < right;
  const auto peers = static_cast<Real>(Bits{reduction.left_peers} + reduction.right_peers);
  switch (reduction.op) {
    case Op::sum:
    case Op::premul_sum:
      return left + right;
    case Op::avg:
      if (reduction.type == DataType::float16 || size_of(reduction.type) == 1) {
        return (left * static_cast<Real>(reduction.left_peers) +
                right * static_cast<Real>(reduction.right_peers)) /
               peers;
      }
      return reduction.last ? (left + right) / peers : left + right;
    case Op::prod:
      return left * right;
    case Op::min:
      return left_is_lower ? left : right;
    case Op::max:
      return left_is_lower ? right : left;
    default:
      throw std::invalid_argument("not an operator on floats");
  }
}

Bits reduce_integers(const Reduction& reduction, Bits left, Bits right) {
  const DataType type = reduction.type;
  const Bits mask = ~Bits{0} >> (64 - 8 * size_of(type));
  const Bits sign = name_of(type).starts_with("int") ? mask / 2 + 1 : 0;
  const bool left_is_lower = (left ^ sign) < (right ^ sign);
  const Bits sum = (left + right) & mask;
  const Bits peers = Bits{reduction.left_peers} + reduction.right_peers;
  switch (reduction.op) {
    case Op::sum:
    case Op::premul_sum:
      return sum;
    case Op::avg:
      if (!reduction.last) return sum;
      return (sum & sign) != 0 ? -((-sum & mask) / peers) & mask : sum / peers;
    case Op::prod:
      return (left * right) & mask;
    case Op::min:
      return left_is_lower ? left : right;
    case Op::max:
      return left_is_lower ? right : left;
    case Op::bit_and:
      return left & right;
    case Op::bit_or:
      return left | right;
    case Op::bit_xor:
      return left ^ right;
    default:
      throw std::invalid_argument("not an operator on integers");
  }
}

}  // namespace

Bits encode(DataType type, double value) {
  if (type == DataType::float64) {
    return std::isnan(value) ? 0x7FF8000000000000 : std::bit_cast<Bits>(value);
  }
  if (type == DataType::float32) {
    return std::isnan(value) ? 0x7FC00000 : std::bit_cast<std::uint32_t>(static_cast<float>(value));
  }
  if (size_of(type) == 1) return encode_8(type, value);
  return encode_16(layout_of(type), value);
}

double decode(DataType type, Bits bits) {
  if (type == DataType::float64) return std::bit_cast<double>(bits);
  if (type == DataType::float32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  if (size_of(type) == 1) return decode_8(type, bits);
  return decode_16(layout_of(type), bits);
}

Bits reduce(const Reduction& reduction, Bits left, Bits right) {
  const DataType type = reduction.type;
  if (!is_floating(type)) return reduce_integers(reduction, left, right);
  const double a = decode(type, left);
  const double b = decode(type, right);
  if (type == DataType::float64) return encode(type, reduce_reals(reduction, a, b));
  return encode(type, reduce_reals(reduction, static_cast<float>(a), static_cast<float>(b)));
}

Bits scale(DataType type, Bits in, double factor) {
  const double value = decode(type, in);
  if (type == DataType::float64) return encode(type, value * factor);
  return encode(type, static_cast<float>(value) * static_cast<float>(factor));
}

}  // namespace ferrule::simd::reference
