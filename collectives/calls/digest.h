#pragma once

#include <cstdint>
#include <span>

namespace ferrule {

/// XXH3 of the words, continuing from `seed`.
std::uint64_t digest_of(std::span<const std::uint64_t> words, std::uint64_t seed);

template <class... Values>
std::uint64_t digest_of_values(Values... values) {
  const std::uint64_t words[] = {static_cast<std::uint64_t>(values)...};
  return digest_of(words, 0);
}

}  // namespace ferrule
