// What `premul_sum` multiplies by. A caller gives it as a double, or as an element of its type.
#pragma once

#include <ferrule/types.h>

#include <cstdint>

namespace ferrule::simd {

/// It has two forms, because a double cannot hold every 64-bit integer.
struct Factor {
  double real = 1;          ///< For a floating type.
  std::uint64_t whole = 1;  ///< For an integer type, which uses only as many bits as it has.

  /// Requires `can_scale(type, value)`.
  static Factor of(DataType type, double value);
  /// The exact value of one element, which may have any alignment.
  static Factor read(DataType type, const void* element);
};

/// A floating type takes any factor, and an integer type takes only its own values.
bool can_scale(DataType type, double value);

}  // namespace ferrule::simd
