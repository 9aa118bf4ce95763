#include "tests/simd/support.h"

#include <cfenv>
#include <cstring>
#include <limits>
#include <random>
#include <sstream>

#include "simd/targets.h"
// Only after the choice of targets.
#include <hwy/targets.h>

namespace ferrule::simd::test {
namespace {

// The reference needs the default mode, and a program linked with -ffast-math starts in another.
class DefaultFloatMode : public testing::Environment {
  void SetUp() override { ASSERT_EQ(std::fesetenv(FE_DFL_ENV), 0); }
};
[[maybe_unused]] const auto* const environment =
    testing::AddGlobalTestEnvironment(new DefaultFloatMode);

Bits all_ones(DataType type) { return ~Bits{0} >> (64 - 8 * size_of(type)); }

Values edge_cases(DataType type) {
  const Bits sign = all_ones(type) / 2 + 1;
  Values values = {0, 1, 2, 3, 7, sign / 2, sign - 2, sign - 1};
  // The 8-bit floats have a test of all their values.
  if (is_floating(type) && size_of(type) > 1) {
    const Bits infinity = reference::encode(type, std::numeric_limits<double>::infinity());
    const Bits quiet_nan = reference::encode(type, std::numeric_limits<double>::quiet_NaN());
    const Bits min_normal = infinity & -infinity;
    const Bits one = reference::encode(type, 1);
    const Bits half_epsilon = reference::encode(type, (reference::decode(type, one + 1) - 1) / 2);
    values.insert(values.end(),
                  {min_normal - 1, min_normal, min_normal + 1, half_epsilon, half_epsilon + 1,
                   reference::encode(type, 0.5), one - 1, one, one + 1, infinity - 1, infinity,
                   infinity + 1, quiet_nan, quiet_nan + 1});
  }
  for (std::size_t i = 0, positive = values.size(); i < positive; ++i) {
    values.push_back(values[i] | sign);
  }
  return values;
}

}  // namespace

void on_every_target(const std::function<void()>& check) {
  const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  ASSERT_FALSE(targets.empty());
  for (const std::int64_t target : targets) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

std::vector<Reduction> all_reductions() {
  constexpr std::uint32_t most = std::numeric_limits<std::uint32_t>::max();
  std::vector<Reduction> reductions;
  for (int t = 0; t <= static_cast<int>(DataType::float8_e5m2); ++t) {
    const auto type = static_cast<DataType>(t);
    for (int o = 0; o <= static_cast<int>(Op::premul_sum); ++o) {
      const auto op = static_cast<Op>(o);
      if (supports(type, op)) reductions.push_back({type, op});
    }
    reductions.push_back({type, Op::avg, 2, 1, false});
    reductions.push_back({type, Op::avg, 2, 5, true});
    reductions.push_back({type, Op::avg, 299, 1, true});
    // Weights this long make the products inexact, which exposes a fused multiply-add.
    reductions.push_back({type, Op::avg, 100003, 100003, true});
    reductions.push_back({type, Op::avg, most, most, true});
  }
  return reductions;
}

std::string describe(const Reduction& reduction) {
  std::ostringstream text;
  text << name_of(reduction.op) << " of " << name_of(reduction.type) << ", " << reduction.left_peers
       << " + " << reduction.right_peers << " peers" << (reduction.last ? ", last" : "");
  return text.str();
}

Operands random_operands(DataType type, std::size_t count) {
  std::mt19937_64 random(count);
  const Bits mask = all_ones(type);
  const Bits sign_and_low_bits = (mask / 2 + 1) | (mask >> 5);
  Operands operands;
  for (std::size_t i = 0; i < count; ++i) {
    const Bits left = random() & mask;
    const Bits may_differ = random() % 2 == 0 ? mask : sign_and_low_bits;
    operands.left.push_back(left);
    operands.right.push_back(left ^ (random() & may_differ));
  }
  return operands;
}

Operands hard_operands(DataType type) {
  Operands operands = random_operands(type, 4000);
  const Values edges = edge_cases(type);
  for (const Bits left : edges) {
    for (const Bits right : edges) {
      operands.left.push_back(left);
      operands.right.push_back(right);
    }
  }
  return operands;
}

Bytes pack(DataType type, const Values& values) {
  const std::size_t size = size_of(type);
  Bytes bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * size], &values[i], size);
  return bytes;
}

Bytes expected_reduction(const Reduction& reduction, const Operands& operands) {
  Values results(operands.left.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i] = reference::reduce(reduction, operands.left[i], operands.right[i]);
  }
  return pack(reduction.type, results);
}

Bytes expected_scaling(DataType type, Values values, double factor) {
  for (Bits& value : values) value = reference::scale(type, value, factor);
  return pack(type, values);
}

Bytes reduced(const Reduction& reduction, Bytes left, const Bytes& right) {
  reduce(reduction, left.data(), left.data(), right.data(), left.size() / size_of(reduction.type));
  return left;
}

Bytes scaled(DataType type, Bytes in, double factor) {
  scale(type, in.data(), in.data(), Factor::of(type, factor), in.size() / size_of(type));
  return in;
}

testing::AssertionResult same_elements(DataType type, const Bytes& actual, const Bytes& expected) {
  if (actual == expected) return testing::AssertionSuccess();
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  const std::size_t size = size_of(type);
  std::size_t at = 0;
  while (std::memcmp(&actual[at], &expected[at], size) == 0) at += size;
  Bits got = 0;
  Bits wanted = 0;
  std::memcpy(&got, &actual[at], size);
  std::memcpy(&wanted, &expected[at], size);
  std::ostringstream text;
  text << name_of(type) << " element " << at / size << std::hex << " is 0x" << got << ", not 0x"
       << wanted;
  return testing::AssertionFailure() << text.str();
}

}  // namespace ferrule::simd::test
