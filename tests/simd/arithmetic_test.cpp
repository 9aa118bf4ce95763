// The values that the kernels compute.
#include <cmath>
#include <numeric>
#include <set>

#include "simd/kernels.h"
#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

using enum DataType;

void expect_like_reference(const Reduction& reduction, const Operands& operands) {
  const DataType type = reduction.type;
  const Bytes left = pack(type, operands.left);
  const Bytes right = pack(type, operands.right);
  const Bytes expected = expected_reduction(reduction, operands);
  on_every_target([&] {
    EXPECT_TRUE(same_elements(type, reduced(reduction, left, right), expected))
        << describe(reduction);
  });
}

void expect_scaled_like_reference(DataType type, const Values& values, double factor) {
  const Bytes in = pack(type, values);
  const Bytes expected = expected_scaling(type, values, factor);
  on_every_target([&] {
    EXPECT_TRUE(same_elements(type, scaled(type, in, factor), expected)) << "times " << factor;
  });
}

Values counting(std::size_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

// Without this, the other tests could all be running one target.
TEST(SimdDispatch, EachTargetHasItsOwnKernels) {
  std::set<Kernel> seen;
  on_every_target([&] { EXPECT_TRUE(seen.insert(reduce_kernel({})).second); });
}

TEST(SimdArithmetic, EveryReductionMatchesTheReference) {
  for (const Reduction& reduction : all_reductions()) {
    expect_like_reference(reduction, hard_operands(reduction.type));
  }
}

TEST(SimdArithmetic, ScalingMatchesTheReference) {
  for (const DataType type : float_types) {
    const Values values = hard_operands(type).left;
    for (const double factor : {1.0, -0.0, 0.1, -3.0, 1e-42, 1e300, HUGE_VAL, -std::nan("1")}) {
      expect_scaled_like_reference(type, values, factor);
    }
  }
}

TEST(SimdArithmetic, Every16BitFloatConvertsAndRounds) {
  const Values all = counting(1 << 16);
  for (const DataType type : {float16, bfloat16}) {
    // Exact results, ties among normals and among subnormals, and the floats either side of a tie.
    for (const double factor : {1.0, 1.5, 0.5, 1.5 + 0x1p-23, 1.5 - 0x1p-23, 0x1.234568p-9}) {
      expect_scaled_like_reference(type, all, factor);
    }
    expect_like_reference({type, Op::sum}, {all, random_operands(type, all.size()).left});
  }
}

TEST(SimdArithmetic, Every16BitSumDividesExactly) {
  const Operands operands = {counting(1 << 16), Values(1 << 16, 0)};
  for (const DataType type : {int16, uint16}) {
    for (const std::uint32_t peers : {3U, 41U, 65535U}) {
      expect_like_reference({type, Op::avg, peers - 1, 1}, operands);
    }
  }
}

// Worked out from docs/numerics.md, so they hold the reference to account as well.
TEST(SimdArithmetic, DocumentedCases) {
  const struct {
    Reduction reduction;
    Bits left, right, result;
  } cases[] = {
      {{int8, Op::sum}, 100, 100, 0xC8},                // -56
      {{int8, Op::avg}, 100, 100, 0xE4},                // -28
      {{int8, Op::avg}, 0xFD, 0, 0xFF},                 // -3 / 2 is -1.
      {{int8, Op::avg, 299, 1}, 100, 27, 0},            // 300 is not taken for 44.
      {{uint8, Op::prod}, 16, 17, 16},                  // 272
      {{bfloat16, Op::sum}, 0x3F80, 0x3B80, 0x3F80},    // A tie rounds down to even,
      {{bfloat16, Op::sum}, 0x3F81, 0x3B80, 0x3F82},    // and up to even.
      {{bfloat16, Op::prod}, 0x7F80, 0, 0x7FC0},        // Infinity times zero.
      {{float16, Op::sum}, 0x7BFF, 0x4BFF, 0x7BFF},     // Just short of 65520.
      {{float16, Op::sum}, 0x7BFF, 0x4C00, 0x7C00},     // 65520 overflows.
      {{float16, Op::max}, 0x3C00, 0xFC01, 0x7E00},     // A signalling NaN wins.
      {{float32, Op::sum}, 1, 1, 2},                    // Subnormals.
      {{float32, Op::min}, 0, 0x80000000, 0x80000000},  // -0
      {{float32, Op::max}, 0x80000000, 0, 0},           // +0
      {{float32, Op::min}, 0xFFFFFFFF, 0, 0x7FC00000},  // The payload goes.
      {{float64, Op::sum}, ~Bits{0}, 0, 0x7FF8000000000000},
      {{float8_e4m3, Op::sum}, 0x7E, 0x7E, 0x7E},        // 448 + 448 saturates,
      {{float8_e4m3, Op::prod}, 0x7E, 0xFE, 0xFE},       // and keeps its sign.
      {{float8_e4m3, Op::min}, 0xFF, 0, 0x7F},           // A NaN wins.
      {{float8_e5m2, Op::sum}, 0x7B, 0x7B, 0x7B},        // 57344 + 57344 saturates,
      {{float8_e5m2, Op::max}, 0x7C, 0, 0x7B},           // as does an infinity.
      {{float8_e5m2, Op::sum}, 0x7C, 0xFC, 0x7F},        // Opposite infinities.
      {{float8_e5m2, Op::avg, 3, 1}, 0x7B, 0xFB, 0x77},  // 28672
  };
  on_every_target([&] {
    for (const auto& known : cases) {
      const DataType type = known.reduction.type;
      const Bytes result =
          reduced(known.reduction, pack(type, {known.left}), pack(type, {known.right}));
      EXPECT_TRUE(same_elements(type, result, pack(type, {known.result})))
          << describe(known.reduction);
    }
  });
}

TEST(SimdArithmetic, Float16AverageOfTheLargestValuesStaysPut) {
  constexpr std::uint32_t peers = 1000;
  const Bytes input = pack(float16, {0x7BFF, 0xFBFF, 0x7BFE});  // 65504, -65504, 65472
  on_every_target([&] {
    Bytes mean = input;
    for (std::uint32_t held = 1; held < peers; ++held) {
      mean = reduced({float16, Op::avg, held, 1, held + 1 == peers}, mean, input);
    }
    EXPECT_TRUE(same_elements(float16, mean, input));
  });
}

}  // namespace
}  // namespace ferrule::simd::test
