// Scalar access to an element of any type, on a little-endian machine.
#pragma once

#include <ferrule/types.h>

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ferrule::bench {

static_assert(std::endian::native == std::endian::little);

constexpr bool is_signed(DataType type) {
  using enum DataType;
  return type != uint8 && type != uint16 && type != uint32 && type != uint64;
}

/// Every whole number of a magnitude below 2^digits is a value of the type.
constexpr int digits_of(DataType type) {
  constexpr int digits[] = {7, 8, 15, 16, 31, 32, 63, 64, 11, 8, 24, 53};
  return digits[static_cast<std::size_t>(type)];
}

/// The bits of `value`, which is zero or in the type's normal range. The 16-bit types truncate.
inline std::uint64_t encode(DataType type, double value) {
  if (type == DataType::float64) return std::bit_cast<std::uint64_t>(value);
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (type == DataType::float32) return bits;
  if (type == DataType::bfloat16 || value == 0) return bits >> 16;
  constexpr std::uint32_t bias_difference = (127 - 15) << 23;
  return (bits >> 16 & 0x8000) | ((bits & 0x7fff'ffff) - bias_difference) >> 13;
}

inline double decode(DataType type, const std::byte* element) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, size_of(type));
  if (type == DataType::float64) return std::bit_cast<double>(bits);
  if (type == DataType::float32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  if (type == DataType::bfloat16)
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16));
  const auto exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<int>(bits & 1023);
  if (exponent == 31) return NAN;
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

}  // namespace ferrule::bench
