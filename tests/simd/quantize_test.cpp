// The codecs against the bounds of docs/quantization.md, on every target.
#include "simd/quantize.h"

#include <bit>
#include <cfenv>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

constexpr Codec codecs[] = {Codec::int8, Codec::int4, Codec::int8_zero_point,
                            Codec::int4_zero_point, Codec::bf16};
constexpr DataType quantized_types[] = {DataType::float32, DataType::bfloat16, DataType::float16};

using Reals = std::vector<double>;

Bytes stored(DataType type, const Reals& reals) {
  Values values;
  for (const double real : reals) values.push_back(reference::encode(type, real));
  return pack(type, values);
}

Reals read(DataType type, const Bytes& bytes) {
  Reals reals;
  for (std::size_t at = 0; at < bytes.size(); at += size_of(type)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[at], size_of(type));
    reals.push_back(reference::decode(type, bits));
  }
  return reals;
}

/// The values after one trip over the wire. The buffers have their exact sizes, for the sanitizer.
Bytes round_trip(Transcoding work, Bytes values) {
  const std::size_t count = values.size() / size_of(work.type);
  Bytes wire(bytes_in_form(Form::wire, work.type, work.codec, count));
  work.left = {raw(values)};
  work.out = raw(wire);
  work.form = Form::wire;
  transcode(work, count);
  transcode(
      {.type = work.type, .codec = work.codec, .left = {raw(wire), Form::wire}, .out = raw(values)},
      count);
  return values;
}

/// Each has a last block that is not whole.
std::map<std::string, Reals> samples(DataType type) {
  const double largest = type == DataType::float16    ? 65504
                         : type == DataType::bfloat16 ? 0x1.FEp127
                                                      : FLT_MAX;
  const double least = type == DataType::float16 ? 0x1p-24 : 0x1p-133;
  std::mt19937 random(7);
  std::map<std::string, Reals> all;
  for (int index = 0; index < 600; ++index) {
    const double noise = std::uniform_real_distribution(-1.0, 1.0)(random);
    all["zeros"].push_back(0);
    all["constant"].push_back(-2.75);
    all["uniform"].push_back(noise);
    all["far from zero"].push_back(1000 + noise);
    all["sparse"].push_back(index % 3 == 0 ? noise + 0.4 : 0);
    all["outliers"].push_back(index % 199 == 0 ? 30000 : noise);
    all["largest"].push_back(index % 5 == 0 ? largest : noise * largest);
    all["subnormal"].push_back(noise * 100 * least);
    const double special[] = {std::nan(""), HUGE_VAL, -HUGE_VAL, 0};
    all["not finite"].push_back(index % 50 < 4 ? special[index % 50] : noise);
    all["nothing finite"].push_back(special[index % 3]);
  }
  return all;
}

/// The distance between two levels, in the block of that value.
double step_at(Codec codec, const Reals& values, std::size_t index) {
  if (codec == Codec::bf16) return std::max(std::abs(values[index]) * 0x1p-7, 0x1p-133);
  const bool zero_point = codec == Codec::int8_zero_point || codec == Codec::int4_zero_point;
  double low = zero_point ? 0 : INFINITY;
  double high = -low;
  bool odd = false;
  const std::size_t first = index / block_values * block_values;
  for (std::size_t at = first; at < std::min(values.size(), first + block_values); ++at) {
    odd = odd || !(std::abs(values[at]) <= 0x1p126);
    if (!std::isfinite(values[at])) continue;
    low = std::min(low, values[at]);
    high = std::max(high, values[at]);
  }
  odd = odd || high - low < 0x1p-100;
  const double top = codec == Codec::int8 || codec == Codec::int8_zero_point ? 255 : 15;
  const double arithmetic = 0x1p-21 * std::max(-low, high) + (odd ? 0x1p-148 : 0);
  return (high - low) / (odd ? top - 4 : zero_point ? top - 1 : top) + 2 * arithmetic;
}

void expect_within_bound(const Transcoding& work, const Reals& in, const Reals& out) {
  for (std::size_t index = 0; index < in.size(); ++index) {
    if (std::isnan(in[index])) {
      ASSERT_TRUE(std::isnan(out[index])) << index;
    } else if (std::isinf(in[index]) || (in[index] == 0 && work.codec >= Codec::int8_zero_point)) {
      ASSERT_EQ(out[index], in[index]) << index;
    } else {
      const double rounding = work.type == DataType::float32 ? 0
                              : work.type == DataType::float16
                                  ? std::max(std::abs(out[index]) * 0x1p-11, 0x1p-25)
                                  : std::max(std::abs(out[index]) * 0x1p-8, 0x1p-134);
      ASSERT_TRUE(std::isfinite(out[index])) << index;
      ASSERT_NEAR(out[index], in[index],
                  step_at(work.codec, in, index) * (work.noise ? 1 : 0.5) + rounding)
          << index;
    }
  }
}

TEST(Codecs, KeepTheirBoundAndGiveTheSameBitsOnEveryTargetAndInEveryMode) {
  for (const DataType type : quantized_types) {
    for (const auto& [name, reals] : samples(type)) {
      const Bytes in = stored(type, reals);
      for (std::size_t choice = 0; choice < 2 * std::size(codecs); ++choice) {
        Transcoding work{type, codecs[choice / 2]};
        if (choice % 2 == 1) work.noise = 12345;
        SCOPED_TRACE(name + " " + std::string(name_of(type)) + " " + std::to_string(choice));
        const Bytes out = round_trip(work, in);
        expect_within_bound(work, read(type, in), read(type, out));
        on_every_target([&] {
          std::fesetround(FE_UPWARD);
          const Bytes again = round_trip(work, in);
          std::fesetround(FE_TONEAREST);
          EXPECT_TRUE(same_elements(type, again, out));
        });
      }
    }
  }
}

/// The same on x86-64 and aarch64, and fixed by the wire version.
TEST(Codecs, HaveTheDocumentedLayout) {
  std::vector<float> values(block_values);
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = 3 + static_cast<float>(index) / 2;
  }
  std::vector<std::uint32_t> wire(66);
  transcode({.left = {raw(values)}, .out = raw(wire), .form = Form::wire}, block_values);
  EXPECT_EQ(std::bit_cast<float>(wire[0]), 3);
  EXPECT_EQ(std::bit_cast<float>(wire[1]), 0.5F);
  for (std::uint32_t word = 0; word < 64; ++word) {
    EXPECT_EQ(wire[2 + word], 0xC0804000 + word * 0x01010101);
  }
}

TEST(Codecs, StochasticRoundingAndErrorFeedbackLeaveNoBias) {
  constexpr int repeats = 400;
  const Bytes in = stored(DataType::float32, samples(DataType::float32)["uniform"]);
  const Reals values = read(DataType::float32, in);
  for (const Codec codec : codecs) {
    for (const bool feedback : {false, true}) {
      std::vector<float> residual(values.size());
      Reals means(values.size());
      for (std::uint32_t repeat = 0; repeat < repeats; ++repeat) {
        Transcoding work{.codec = codec, .residual = feedback ? raw(residual) : nullptr};
        if (!feedback) work.noise = repeat * 7919;
        const Reals out = read(work.type, round_trip(work, in));
        for (std::size_t index = 0; index < out.size(); ++index)
          means[index] += out[index] / repeats;
      }
      // Plain rounding is off by up to half a step. Five standard deviations are an eighth.
      for (std::size_t index = 0; index < means.size(); ++index) {
        ASSERT_NEAR(means[index], values[index],
                    step_at(codec, values, index) / (feedback ? 100 : 8) + 1e-7)
            << name_of(codec) << " " << feedback;
      }
    }
  }
}

TEST(Codecs, ValuesThatAreNotFiniteStayOutOfTheResidual) {
  const Bytes in = stored(DataType::float32, samples(DataType::float32)["not finite"]);
  for (const Codec codec : codecs) {
    std::vector<float> residual(in.size() / sizeof(float));
    round_trip({.codec = codec, .residual = raw(residual)}, in);
    for (const float lost : residual) ASSERT_LT(std::abs(lost), 0.1F);
  }
}

}  // namespace
}  // namespace ferrule::simd::test
