#include "simd/patch.h"

#include <random>

#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

std::span<std::byte> span_of(Bytes& bytes) { return std::as_writable_bytes(std::span(bytes)); }

/// The format as docs/protocol.md gives it, one element at a time.
Bytes plain_patch(const Bytes& base, const Bytes& target, std::size_t width) {
  Bytes patch;
  std::size_t gap = 0;
  for (std::size_t at = 0; at < base.size(); at += width) {
    if (std::equal(&base[at], &base[at] + width, &target[at])) {
      ++gap;
      continue;
    }
    for (; gap > 127; gap /= 128) patch.push_back(128 + gap % 128);
    patch.push_back(std::exchange(gap, 0));
    patch.insert(patch.end(), &target[at], &target[at] + width);
  }
  return patch;
}

void expect_round_trip(std::size_t width, std::size_t count, unsigned one_in) {
  std::mt19937 random(count + one_in);
  Bytes base(count * width);
  for (std::uint8_t& byte : base) byte = random();
  Bytes target = base;
  for (std::size_t index = 0; index < count; ++index) {
    if (random() % one_in == 0) target[index * width + random() % width] ^= 1 << random() % 8;
  }
  const Bytes expected = plain_patch(base, target, width);
  Bytes patch(expected.size());
  ASSERT_EQ(make_patch(span_of(base), span_of(target), width, span_of(patch)), expected.size());
  ASSERT_EQ(patch, expected);
  if (!patch.empty()) {
    Bytes small(patch.size() - 1);
    EXPECT_FALSE(make_patch(span_of(base), span_of(target), width, span_of(small)));
  }
  EXPECT_TRUE(apply_patch(span_of(base), width, span_of(patch)));
  EXPECT_EQ(base, target);
}

TEST(Patch, HasExactlyTheElementsThatDifferOnEveryTarget) {
  on_every_target([] {
    for (const std::size_t width : {1, 2, 4, 8}) {
      for (const std::size_t count : {0, 1, 7, 8, 31, 64, 65, 1000, 70001}) {
        for (const unsigned one_in : {1, 3, 100, 30000}) expect_round_trip(width, count, one_in);
      }
    }
  });
}

TEST(Patch, OneThatIsMalformedWritesNothingOutside) {
  Bytes values(8);
  for (Bytes patch : {Bytes{4, 1, 1}, Bytes{0, 1}, Bytes{128}, Bytes{3, 1, 1, 0, 1, 1},
                      Bytes{255, 255, 255, 255, 255, 255, 255, 255, 255, 1, 1, 1}}) {
    EXPECT_FALSE(apply_patch(span_of(values), 2, span_of(patch)));
  }
}

}  // namespace
}  // namespace ferrule::simd::test
