// Highway includes this file once per target.
#include "simd/patch.h"

#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

#include "simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/patch.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ferrule::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// A bit for each of 64 bytes, which is set if they differ.
HWY_INLINE std::uint64_t differing_bytes(const std::byte* one, const std::byte* other) {
  const hn::CappedTag<std::uint8_t, 64> bytes;
  std::uint64_t marks = 0;
  for (std::size_t offset = 0; offset < 64; offset += hn::Lanes(bytes)) {
    const auto left = hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(one) + offset);
    const auto right = hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(other) + offset);
    std::uint8_t bits[8] = {};
    hn::StoreMaskBits(bytes, hn::Ne(left, right), bits);
    marks |= std::bit_cast<std::uint64_t>(bits) << offset;
  }
  return marks;
}

/// Marks the first byte of each element that differs, and returns their number.
std::size_t mark_changes(const std::byte* one, const std::byte* other, std::size_t size,
                         std::size_t width, std::uint64_t* marks) {
  const std::uint64_t first_bytes = UINT64_MAX / ((std::uint64_t{1} << width) - 1);
  std::size_t count = 0;
  const auto note = [&](std::uint64_t found) HWY_ATTR {
    for (std::size_t shift = 1; shift < width; shift *= 2) found |= found >> shift;
    *marks++ = found & first_bytes;
    count += std::popcount(found & first_bytes);
  };
  std::size_t at = 0;
  for (; at + 64 <= size; at += 64) note(differing_bytes(one + at, other + at));
  if (at == size) return count;
  std::byte tails[2][64] = {};
  std::memcpy(tails[0], one + at, size - at);
  std::memcpy(tails[1], other + at, size - at);
  note(differing_bytes(tails[0], tails[1]));
  return count;
}

}  // namespace
}  // namespace ferrule::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::simd {

HWY_EXPORT(mark_changes);

namespace {

/// A copy of a size that the compiler knows is one instruction.
void copy_element(std::byte* to, const std::byte* from, std::size_t width) {
  if (width == 2) return void(std::memcpy(to, from, 2));
  if (width == 4) return void(std::memcpy(to, from, 4));
  std::memcpy(to, from, width);
}

}  // namespace

std::optional<std::size_t> make_patch(std::span<const std::byte> base,
                                      std::span<const std::byte> target, std::size_t width,
                                      std::span<std::byte> out) {
  std::vector<std::uint64_t> marks((base.size() + 63) / 64);
  const std::size_t changes = HWY_DYNAMIC_DISPATCH(mark_changes)(base.data(), target.data(),
                                                                 base.size(), width, marks.data());
  if (changes * (1 + width) > out.size()) return std::nullopt;
  const int width_bits = std::countr_zero(width);
  std::size_t written = 0;
  std::size_t next = 0;
  for (std::size_t word = 0; word < marks.size(); ++word) {
    for (std::uint64_t left = marks[word]; left != 0; left &= left - 1) {
      const std::size_t at = 64 * word + std::countr_zero(left);
      std::size_t gap = (at - next) >> width_bits;
      const std::size_t gap_bytes = (static_cast<std::size_t>(std::bit_width(gap | 1)) + 6) / 7;
      if (written + gap_bytes + width > out.size()) return std::nullopt;
      for (; gap >= 128; gap >>= 7) out[written++] = static_cast<std::byte>(gap | 128);
      out[written++] = static_cast<std::byte>(gap);
      copy_element(&out[written], &target[at], width);
      written += width;
      next = at + width;
    }
  }
  return written;
}

bool apply_patch(std::span<std::byte> values, std::size_t width, std::span<const std::byte> patch) {
  constexpr int most_gap_bits = 35;
  std::size_t next = 0;
  for (std::size_t read = 0; read < patch.size();) {
    std::size_t gap = 0;
    for (int shift = 0;; shift += 7) {
      if (read == patch.size() || shift == most_gap_bits) return false;
      const auto digit = std::to_integer<std::size_t>(patch[read++]);
      gap |= (digit & 127) << shift;
      if (digit < 128) break;
    }
    next += gap * width;
    if (read + width > patch.size() || next + width > values.size()) return false;
    copy_element(&values[next], &patch[read], width);
    read += width;
    next += width;
  }
  return true;
}

}  // namespace ferrule::simd
#endif
