// Draws a call's codec, and bounds its error as docs/quantization.md does.
#pragma once

#include <ferrule/options.h>

#include <cmath>

#include "tests/soak/soak.h"

namespace ferrule::soak {

inline Quantization draw_quantization(Random& random, bool may_be_sparse) {
  if (may_be_sparse && random.one_in(3)) {
    const bool keeps_all = random.one_in(2);
    return {.between_sites = random.one_in(3),
            .top_k = keeps_all ? 1 : 0.03,
            .value_bits = keeps_all ? 8 : 2};
  }
  constexpr Codec codecs[] = {Codec::int8, Codec::int4, Codec::int8_zero_point,
                              Codec::int4_zero_point, Codec::bf16};
  return {.codec = codecs[random.below(std::size(codecs))],
          .rounding = random.one_in(3) ? Rounding::stochastic : Rounding::nearest,
          .between_sites = random.one_in(3)};
}

/// For inputs whose magnitudes sum to at most `magnitude`.
inline double error_bound(const Quantization& quantization, double magnitude,
                          std::size_t encodings) {
  // Where all values are kept, their 8 bits are as fine as those of a codec.
  if (quantization.top_k > 0 && quantization.top_k < 1) return magnitude;
  const Codec codec = quantization.codec;
  const bool nibbles = codec == Codec::int4 || codec == Codec::int4_zero_point;
  const double step = codec == Codec::bf16 ? 0x1p-7 : nibbles ? 2.0 / 14 : 2.0 / 254;
  const double each = (quantization.rounding == Rounding::nearest ? step / 2 : step) + 0x1p-21;
  return magnitude * (std::pow(1 + each, static_cast<double>(encodings)) - 1 + 0x1p-23);
}

}  // namespace ferrule::soak
