// Lossless patches: the elements in which two arrays differ, bit for bit.
//
// For each of those a patch has the number of equal elements before it, as a LEB128 varint, and
// then its new bits. With 1% of 16-bit values changed that is 3.3 bytes for each.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace ferrule::simd {

/// Returns the patch's size, or nothing if `out` is too small for it. Both arrays have the same
/// number of elements of `width` bytes, which is 1, 2, 4 or 8.
std::optional<std::size_t> make_patch(std::span<const std::byte> base,
                                      std::span<const std::byte> target, std::size_t width,
                                      std::span<std::byte> out);

/// False if the patch is malformed, and then a part of it may have been applied.
bool apply_patch(std::span<std::byte> values, std::size_t width, std::span<const std::byte> patch);

}  // namespace ferrule::simd
