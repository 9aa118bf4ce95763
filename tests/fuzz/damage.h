// Sound bytes with a few changes, so that the damage falls deep inside a format.
#pragma once

#include "tests/fuzz/input.h"

namespace ferrule::fuzz {

/// Without spare capacity, so that AddressSanitizer sees a read past the end.
inline std::vector<std::byte> damaged(Input& input, std::span<const std::byte> sound) {
  std::vector<std::byte> bytes(sound.begin(), sound.end());
  for (std::size_t left = input.below(4); left > 0; --left) {
    const auto at = static_cast<std::ptrdiff_t>(input.below(bytes.size() + 1));
    const auto removed =
        static_cast<std::ptrdiff_t>(input.rarely() ? bytes.size() : input.below(3));
    bytes.erase(bytes.begin() + at, bytes.begin() + std::min(at + removed, std::ssize(bytes)));
    const auto added = input.bytes(input.rarely() ? 64 : input.below(3));
    bytes.insert(bytes.begin() + at, added.begin(), added.end());
  }
  return {bytes.begin(), bytes.end()};
}

}  // namespace ferrule::fuzz
