// The codecs, fused with the arithmetic around them. Like the other kernels, they give the same
// bits on every CPU and in every floating-point mode. docs/quantization.md defines the formats.
#pragma once

#include <ferrule/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "simd/reduce.h"

namespace ferrule::simd {

/// Values that share one scale. The last block of a sequence is padded.
inline constexpr std::size_t block_values = 256;

/// How the values of a quantised operation are stored.
enum class Form : std::uint8_t {
  native,  ///< In the caller's type.
  wide,    ///< In float32, as partial results are.
  wire,    ///< Encoded.
};

constexpr bool can_quantize(DataType type) {
  return type == DataType::float32 || type == DataType::bfloat16 || type == DataType::float16;
}

constexpr std::size_t bytes_in_form(Form form, DataType type, Codec codec, std::size_t count) {
  if (form != Form::wire) return count * (form == Form::wide ? sizeof(float) : size_of(type));
  const std::size_t bits = codec == Codec::bf16                                      ? 16
                           : codec == Codec::int4 || codec == Codec::int4_zero_point ? 4
                                                                                     : 8;
  const std::size_t header = codec == Codec::bf16 ? 0 : 2 * sizeof(float);
  return (count + block_values - 1) / block_values * (header + block_values * bits / 8);
}

/// `out = left`, `left * factor` or `left op right`, computed in float32.
struct Transcoding {
  struct Operand {
    const std::byte* data = nullptr;
    Form form = Form::native;
  };

  DataType type = DataType::float32;
  Codec codec = Codec::int8;
  Operand left{};
  Operand right{};
  std::optional<Reduction> reduction{};  ///< Of float32.
  std::optional<double> factor{};
  /// May be an operand of the same form.
  std::byte* out = nullptr;
  Form form = Form::native;

  // Where `form` is `wire`:
  /// Rounds stochastically, value `i` by a hash of `*noise + i`.
  std::optional<std::uint32_t> noise{};
  /// Float32 that is added before encoding, and then takes what the encoding lost.
  std::byte* residual = nullptr;
  /// The residual is this many times the values.
  float residual_unit = 1;
};

void transcode(const Transcoding& work, std::size_t count);

}  // namespace ferrule::simd
