// The sparse codec against a sort, and against docs/sparse.md, on every target.
#include "simd/sparse.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <random>
#include <span>

#include "simd/sparse_codec.h"
#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

using Singles = std::vector<float>;

/// The buffers have their exact sizes, for the sanitizer.
struct SparseTrip {
  SparseTrip(Sparsity sparsity, Singles values, Singles carried = {})
      : wire(sparsity.bytes_of(values.size())),
        decoded(values.size(), 7),
        residual(std::move(carried)) {
    residual.resize(values.size());
    transcode(
        {.left = {raw(values)}, .out = raw(wire), .form = Form::wire, .residual = raw(residual)},
        sparsity, values.size());
    EXPECT_TRUE(has_valid_indices(sparsity, raw(wire), values.size()));
    transcode({.left = {raw(wire), Form::wire}, .out = raw(decoded)}, sparsity, values.size());
  }

  Bytes wire;
  Singles decoded;
  Singles residual;
};

/// By `seed`, normal numbers, or so few different ones that most tie, or mostly zeros.
Singles draw_values(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Singles values(count);
  for (float& value : values) {
    value = normal(random);
    if (seed % 3 == 1) value = std::round(value);
    if (seed % 3 == 2 && random() % 100 != 0) value = 0;
  }
  return values;
}

void expect_largest_of_chunk(Sparsity sparsity, std::span<const float> values,
                             std::span<const float> decoded) {
  std::vector<std::size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t one, std::size_t other) {
    return std::abs(values[one]) > std::abs(values[other]);
  });
  const std::size_t kept = (sparsity.kept * values.size() + 4095) / 4096;
  const float range = std::abs(values[order[0]]) - std::abs(values[order[kept - 1]]);
  const float bound = range / (sparsity.value_bits == 2   ? 1.0F
                               : sparsity.value_bits == 4 ? 14.0F
                                                          : 254.0F);
  for (std::size_t place = 0; place < order.size(); ++place) {
    const float value = values[order[place]];
    if (place < kept && value != 0) {
      ASSERT_GT(decoded[order[place]] * value, 0);
      ASSERT_NEAR(decoded[order[place]], value, bound + 1e-6);
    } else {
      ASSERT_EQ(std::bit_cast<std::uint32_t>(decoded[order[place]]), 0U);
    }
  }
}

TEST(SparseCodec, KeepsTheLargestOfEachChunkAndLeavesTheRestInTheResidual) {
  unsigned seed = 0;
  for (const double share : {1e-9, 0.01, 0.03, 0.125, 0.7, 1.0}) {
    for (const int bits : {2, 4, 8}) {
      for (const std::size_t count : {1, 4095, 4096, 2 * 4096 + 77}) {
        const Sparsity sparsity = Sparsity::of(share, bits);
        const Singles values = draw_values(count, ++seed);
        SCOPED_TRACE(seed);
        std::optional<Bytes> first;
        on_every_target([&] {
          const SparseTrip trip(sparsity, values);
          EXPECT_EQ(trip.wire, first.value_or(trip.wire));
          first = trip.wire;
          for (std::size_t at = 0; at < count; at += chunk_values) {
            const std::size_t size = std::min(chunk_values, count - at);
            expect_largest_of_chunk(sparsity, {&values[at], size}, {&trip.decoded[at], size});
          }
          for (std::size_t at = 0; at < count; ++at) {
            ASSERT_EQ(trip.residual[at], values[at] - trip.decoded[at]);
          }
        });
      }
    }
  }
}

TEST(SparseCodec, HasTheDocumentedLayout) {
  EXPECT_EQ(Sparsity::of(0.03, 2).bytes_of(4096), 148U);
  // Two values are kept, so an index has 11 low bits and an entry 13.
  Singles values(4096);
  values[5] = 1;
  values[2048 + 3] = -2;
  values[9] = 0.5;
  const Bytes expected{0, 0, 0x80, 0x3F, 0, 0, 0, 0x40, 5, 3 << 5, 0, 3, 0b101};
  EXPECT_EQ(SparseTrip(Sparsity::of(2.0 / 4096, 2), values).wire, expected);
}

TEST(SparseCodec, TheResidualIsAddedBeforeTheChoice) {
  const SparseTrip trip(Sparsity::of(0.25, 8), {3, 1, 0, 2}, {-1, 4, 1, 0});
  EXPECT_EQ(trip.decoded, (Singles{0, 5, 0, 0}));
  EXPECT_EQ(trip.residual, (Singles{2, 0, 1, 2}));
}

TEST(SparseCodec, WhatIsNotFiniteArrivesAsNaNAndNeverEntersTheResidual) {
  on_every_target([] {
    const SparseTrip trip(Sparsity::of(0.4, 2), {1, INFINITY, -NAN, 2, -INFINITY});
    for (std::size_t at = 0; at < 5; ++at) {
      EXPECT_EQ(std::bit_cast<std::uint32_t>(trip.decoded[at]),
                at == 1 || at == 2 ? 0x7FC00000 : 0);
    }
    EXPECT_EQ(trip.residual, (Singles{1, 0, 0, 2, 0}));
    for (const int bits : {2, 4, 8}) {
      const Singles extremes{FLT_MAX, -FLT_TRUE_MIN};
      EXPECT_EQ(SparseTrip(Sparsity::of(1, bits), extremes).decoded, extremes);
    }
  });
}

TEST(SparseCodec, CorruptIndicesAreFoundAndNeverFollowed) {
  const Sparsity sparsity = Sparsity::of(0.03, 2);
  constexpr std::size_t count = 1000;
  const Bytes sound = SparseTrip(sparsity, draw_values(count, 0)).wire;
  std::size_t found = 0;
  for (std::size_t bit = 8 * Sparsity::header_bytes; bit < 8 * sound.size(); ++bit) {
    Bytes wire = sound;
    wire[bit / 8] ^= 1 << bit % 8;
    found += has_valid_indices(sparsity, raw(wire), count) ? 0 : 1;
    Singles values(chunk_values);
    add_chunk(sparsity, raw(values), raw(wire), count);
    ASSERT_EQ(Singles(values.begin() + count, values.end()), Singles(chunk_values - count));
  }
  // One mark more than the chunk may have is always seen.
  EXPECT_GE(found, 8 * sparsity.map_bytes() - sparsity.kept_of(count));
}

}  // namespace
}  // namespace ferrule::simd::test
