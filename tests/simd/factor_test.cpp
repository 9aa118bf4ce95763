// The factor of `premul_sum`, and its product with integers.
#include <bit>
#include <cmath>

#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

using enum DataType;

TEST(SimdFactor, IntegerProductsWrap) {
  for (const DataType type : {int8, uint8, int16, uint16, int32, uint32, int64, uint64}) {
    const Values values = hard_operands(type).left;
    // No double holds the last two.
    for (const Bits bits : {Bits{0}, Bits{1}, Bits{3}, ~Bits{0}, Bits{0x9E3779B97F4A7C95}}) {
      const Bytes element = pack(type, {bits});
      const Bytes expected =
          expected_reduction({type, Op::prod}, {values, Values(values.size(), bits)});
      on_every_target([&] {
        Bytes data = pack(type, values);
        scale(type, data.data(), data.data(), Factor::read(type, element.data()), values.size());
        EXPECT_TRUE(same_elements(type, data, expected)) << "times " << bits;
      });
    }
  }
}

TEST(SimdFactor, AFloatingElementIsReadExactly) {
  for (const DataType type : float_types) {
    Values values = hard_operands(type).right;
    if (size_of(type) <= 2) {
      for (Bits bits = 0; bits < Bits{1} << 8 * size_of(type); ++bits) values.push_back(bits);
    }
    Bytes unaligned = pack(type, values);
    unaligned.insert(unaligned.begin(), 0);
    for (std::size_t at = 0; at < values.size(); ++at) {
      const double got = Factor::read(type, &unaligned[1 + at * size_of(type)]).real;
      const double wanted = reference::decode(type, values[at]);
      ASSERT_TRUE(std::isnan(wanted) ? std::isnan(got)
                                     : std::bit_cast<Bits>(got) == std::bit_cast<Bits>(wanted))
          << name_of(type) << " " << values[at] << " is read as " << got << ", not " << wanted;
    }
  }
}

TEST(SimdFactor, AnIntegerTypeTakesOnlyItsOwnValues) {
  const struct {
    DataType type;
    double below, least, greatest, above;
  } ranges[] = {
      {int8, -129, -128, 127, 128},
      {uint8, -1, 0, 255, 256},
      {int16, -32769, -32768, 32767, 32768},
      {uint16, -1, 0, 65535, 65536},
      {int32, -0x1p31 - 1, -0x1p31, 0x1p31 - 1, 0x1p31},
      {uint32, -1, 0, 0x1p32 - 1, 0x1p32},
      {int64, -0x1p63 - 2048, -0x1p63, 0x1p63 - 1024, 0x1p63},
      {uint64, -1, 0, 0x1p64 - 2048, 0x1p64},
  };
  for (const auto& [type, below, least, greatest, above] : ranges) {
    SCOPED_TRACE(name_of(type));
    for (const double refused : {below, above, 0.5, HUGE_VAL, -HUGE_VAL, std::nan("")}) {
      EXPECT_FALSE(can_scale(type, refused)) << refused;
    }
    ASSERT_TRUE(can_scale(type, least) && can_scale(type, greatest) && can_scale(type, -0.0));
    EXPECT_EQ(Factor::of(type, least).whole, static_cast<Bits>(static_cast<std::int64_t>(least)));
    EXPECT_EQ(Factor::of(type, greatest).whole, static_cast<Bits>(greatest));
  }
}

}  // namespace
}  // namespace ferrule::simd::test
