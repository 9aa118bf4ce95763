// The 8-bit floats, which have so few values that every pair is tried.
#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

constexpr DataType e4m3 = DataType::float8_e4m3;
constexpr DataType e5m2 = DataType::float8_e5m2;

Values every_byte() {
  Values values;
  for (Bits bits = 0; bits < 256; ++bits) values.push_back(bits);
  return values;
}

TEST(SimdFloat8, EveryPairMatchesTheReference) {
  Operands pairs;
  for (Bits both = 0; both < 1 << 16; ++both) {
    pairs.left.push_back(both % 256);
    pairs.right.push_back(both / 256);
  }
  for (const Reduction& reduction : all_reductions()) {
    const DataType type = reduction.type;
    if (type != e4m3 && type != e5m2) continue;
    const Bytes left = pack(type, pairs.left);
    const Bytes right = pack(type, pairs.right);
    const Bytes expected = expected_reduction(reduction, pairs);
    on_every_target([&] {
      EXPECT_TRUE(same_elements(type, reduced(reduction, left, right), expected))
          << describe(reduction);
    });
  }
}

TEST(SimdFloat8, EveryValueScalesByEveryOtherAndBesideTies) {
  const Values all = every_byte();
  for (const DataType type : {e4m3, e5m2}) {
    std::vector<double> factors = {1.5 + 0x1p-23, 1.5 - 0x1p-23, 0.5 + 0x1p-24, 0.5 - 0x1p-25};
    for (const Bits bits : all) factors.push_back(reference::decode(type, bits));
    for (const double factor : factors) {
      const Bytes expected = expected_scaling(type, all, factor);
      on_every_target([&] {
        EXPECT_TRUE(same_elements(type, scaled(type, pack(type, all), factor), expected))
            << "times " << factor;
      });
    }
  }
}

// The results are those of PyTorch 2.16 for `float8_e4m3fn` and `float8_e5m2`, there and back.
TEST(SimdFloat8, ConvertsAsPyTorchDoes) {
  struct Rounded {
    Bits bits;
    double value;
  };
  const struct {
    double value;
    Rounded in_e4m3, in_e5m2;
  } cases[] = {
      {0.1, {0x1D, 0.1015625}, {0x2E, 0.09375}},
      {-0.3, {0xAA, -0.3125}, {0xB5, -0.3125}},
      {1.0625, {0x38, 1}, {0x3C, 1}},
      {1.125, {0x39, 1.125}, {0x3C, 1}},
      {1.1875, {0x3A, 1.25}, {0x3D, 1.25}},
      {1.375, {0x3B, 1.375}, {0x3E, 1.5}},
      {3.14159, {0x45, 3.25}, {0x42, 3}},
      {17, {0x58, 16}, {0x4C, 16}},
      {-100, {0xEC, -96}, {0xD6, -96}},
      {447, {0x7E, 448}, {0x5F, 448}},
      {0x1p-10, {0x00, 0}, {0x14, 0x1p-10}},
      {0x3p-10, {0x02, 0x1p-8}, {0x1A, 0x3p-10}},
      {0.0146, {0x07, 0.013671875}, {0x23, 0.013671875}},
      {0x1p-17, {0x00, 0}, {0x00, 0}},
      {0x3p-17, {0x00, 0}, {0x02, 0x1p-15}},
      {-5e-5, {0x80, -0.0}, {0x83, -0x3p-16}},
      {-1e-9, {0x80, -0.0}, {0x80, -0.0}},
  };
  for (const auto& known : cases) {
    for (const DataType type : {e4m3, e5m2}) {
      SCOPED_TRACE(known.value);
      const Rounded rounded = type == e4m3 ? known.in_e4m3 : known.in_e5m2;
      EXPECT_EQ(reference::encode(type, known.value), rounded.bits);
      EXPECT_EQ(reference::decode(type, rounded.bits), rounded.value);
      const Bytes one = pack(type, {reference::encode(type, 1)});
      on_every_target([&] {
        EXPECT_TRUE(
            same_elements(type, scaled(type, one, known.value), pack(type, {rounded.bits})));
      });
    }
  }
}

}  // namespace
}  // namespace ferrule::simd::test
