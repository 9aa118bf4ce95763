// Round trips and rates in coarse steps, four to each doubling, so that noise seldom changes one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace ferrule {

/// From 1 on, so that 0 can stand for nothing measured.
inline std::uint8_t class_of(std::uint64_t figure) {
  if (figure == 0) return 0;
  return static_cast<std::uint8_t>(1 + std::min(std::lround(4 * std::log2(figure)), 200L));
}

inline std::uint64_t figure_of(std::uint8_t step) {
  return step == 0 ? 0 : std::llround(std::exp2(std::min(step - 1, 200) / 4.0));
}

}  // namespace ferrule
