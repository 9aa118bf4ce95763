// The sizes of the sparse format, which docs/sparse.md defines.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace ferrule::simd {

/// Values among which the largest are chosen. The last chunk of a sequence may be shorter.
inline constexpr std::size_t chunk_values = 4096;

struct Sparsity {
  /// `share` is from 0 to 1, and 0 stands for a dense call.
  static constexpr Sparsity of(double share, int value_bits) {
    if (share <= 0) return {};
    const auto halves = static_cast<std::uint32_t>(share * 2 * chunk_values);
    return {std::max((halves + 1) / 2, 1U), static_cast<std::uint32_t>(value_bits)};
  }

  std::uint32_t kept = 0;  ///< The most values of a whole chunk.
  std::uint32_t value_bits = 0;

  constexpr explicit operator bool() const { return kept > 0; }

  [[nodiscard]] constexpr std::size_t kept_of(std::size_t count) const {
    return (kept * count + chunk_values - 1) / chunk_values;
  }

  /// An index is split into so many low bits, which its entry holds, and a high part in the map.
  [[nodiscard]] constexpr std::uint32_t low_bits() const {
    return std::bit_width(chunk_values / kept) - 1;
  }

  static constexpr std::size_t header_bytes = 2 * sizeof(float);
  [[nodiscard]] constexpr std::size_t entries_bytes() const {
    return (kept * (low_bits() + value_bits) + 7) / 8;
  }
  [[nodiscard]] constexpr std::size_t map_bytes() const {
    return (kept + (chunk_values >> low_bits()) + 7) / 8;
  }
  [[nodiscard]] constexpr std::size_t bytes_of(std::size_t count) const {
    return (count + chunk_values - 1) / chunk_values *
           (header_bytes + entries_bytes() + map_bytes());
  }
  /// How many times smaller than float32 it is, rounded down. That is at least 3.
  [[nodiscard]] constexpr std::size_t compression() const {
    return chunk_values * sizeof(float) / bytes_of(chunk_values);
  }
};

}  // namespace ferrule::simd
