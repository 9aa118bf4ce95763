// Element types and reduction operators. docs/numerics.md defines their arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace ferrule {

enum class DataType : std::uint8_t {
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  /// OCP's two 8-bit formats. No `Element` stands for them, so name the type in a borrow of bytes.
  float8_e4m3,  ///< It has no infinities. PyTorch calls it `float8_e4m3fn`.
  float8_e5m2,  ///< The upper half of a binary16.
};

enum class Op : std::uint8_t {
  sum,
  avg,
  prod,
  min,
  max,
  bit_and,  ///< Integers only, as are the next two.
  bit_or,
  bit_xor,
  premul_sum,  ///< The sum of each peer's input times its `CallOptions::scale` or `factor`.
};

/// How values cross the network. docs/quantization.md has the formats and their errors.
enum class Codec : std::uint8_t {
  none,
  int8,             ///< 256 levels from the least to the greatest value of each block.
  int4,             ///< Likewise with 16.
  int8_zero_point,  ///< The levels include zero, so a zero stays exact.
  int4_zero_point,
  bf16,
};

/// Storage for an IEEE 754 binary16.
struct Float16 {
  std::uint16_t bits;
};

/// Storage for the upper half of an IEEE 754 binary32.
struct BFloat16 {
  std::uint16_t bits;
};

constexpr bool is_floating(DataType type) { return type >= DataType::float16; }

constexpr std::size_t size_of(DataType type) {
  constexpr std::size_t sizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1};
  return sizes[static_cast<std::size_t>(type)];
}

constexpr std::string_view name_of(DataType type) {
  constexpr std::string_view names[] = {
      "int8",   "uint8",   "int16",    "uint16",  "int32",   "uint32",      "int64",
      "uint64", "float16", "bfloat16", "float32", "float64", "float8_e4m3", "float8_e5m2"};
  return names[static_cast<std::size_t>(type)];
}

constexpr std::string_view name_of(Op op) {
  constexpr std::string_view names[] = {"sum",     "avg",    "prod",    "min",       "max",
                                        "bit_and", "bit_or", "bit_xor", "premul_sum"};
  return names[static_cast<std::size_t>(op)];
}

constexpr std::string_view name_of(Codec codec) {
  constexpr std::string_view names[] = {
      "none", "int8", "int4", "int8_zero_point", "int4_zero_point", "bf16"};
  return names[static_cast<std::size_t>(codec)];
}

template <class T>
concept Element =
    (std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8) ||
    std::is_same_v<T, std::byte> || std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16> ||
    std::is_same_v<T, float> || std::is_same_v<T, double>;

template <Element T>
constexpr DataType data_type_of() {
  if (std::is_same_v<T, Float16>) return DataType::float16;
  if (std::is_same_v<T, BFloat16>) return DataType::bfloat16;
  if (std::is_same_v<T, float>) return DataType::float32;
  if (std::is_same_v<T, double>) return DataType::float64;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? DataType::int8 : DataType::uint8;
  if (sizeof(T) == 2) return std::is_signed_v<T> ? DataType::int16 : DataType::uint16;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? DataType::int32 : DataType::uint32;
  return std::is_signed_v<T> ? DataType::int64 : DataType::uint64;
}

}  // namespace ferrule
