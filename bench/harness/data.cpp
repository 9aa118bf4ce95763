#include "bench/harness/data.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "bench/harness/elements.h"

namespace ferrule::bench {
namespace {

// With every rank taking part, a product would leave float16's range, and a bitwise and or or
// would end as a constant. So the ranks take turns, and the others give a neutral value.
constexpr std::uint64_t ranks_per_product = 8;
constexpr std::uint64_t ranks_per_mask = 3;

// The finaliser of SplitMix64.
std::uint64_t mix(std::uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58'476d'1ce4'e5b9;
  value = (value ^ value >> 27) * 0x94d0'49bb'1331'11eb;
  return value ^ value >> 31;
}

template <class Bits>
void generate(Pattern& pattern, Bits bits_at) {
  const std::size_t size = size_of(pattern.type);
  for (std::size_t index = 0; index < pattern.bytes.size() / size; ++index) {
    const std::uint64_t bits = bits_at(index);
    std::memcpy(&pattern.bytes[index * size], &bits, size);
  }
}

bool matches(const Pattern& pattern, const std::byte* actual, const std::byte* expected) {
  if (!is_floating(pattern.type)) return std::memcmp(actual, expected, size_of(pattern.type)) == 0;
  const double wanted = decode(pattern.type, expected);
  return std::abs(decode(pattern.type, actual) - wanted) <=
         pattern.absolute_tolerance + pattern.relative_tolerance * std::abs(wanted);
}

std::vector<int> ranks_below(int end) {
  std::vector<int> ranks(end);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

void Pattern::fill(std::byte* data, std::size_t count) const {
  const std::size_t total = count * size_of(type);
  for (std::size_t done = 0; done < total; done += bytes.size()) {
    std::memcpy(data + done, bytes.data(), std::min(bytes.size(), total - done));
  }
}

std::size_t Pattern::count_wrong(const std::byte* data, std::size_t count,
                                 std::size_t first) const {
  const std::size_t size = size_of(type);
  std::size_t wrong = 0;
  for (std::size_t done = 0; done < count;) {
    const std::size_t phase = (first + done) % period;
    const std::size_t run = std::min(period - phase, count - done);
    const std::byte* actual = data + done * size;
    const std::byte* expected = &bytes[phase * size];
    if (std::memcmp(actual, expected, run * size) != 0) {
      for (std::size_t offset = 0; offset < run * size; offset += size) {
        wrong += matches(*this, actual + offset, expected + offset) ? 0 : 1;
      }
    }
    done += run;
  }
  return wrong;
}

Data::Data(const Case& what, std::uint64_t seed) : case_(what), seed_(mix(seed + 1)) {
  const int scale_digits = what.op == Op::premul_sum ? 1 : 0;
  capacity_ = (std::uint64_t{1} << (std::min(digits_of(what.type), 62) - scale_digits)) - 1;
  max_summand_ = std::max<std::uint64_t>(capacity_ / what.peers, 1);
}

Pattern Data::blank() const {
  const std::size_t count = std::min(case_.input_count(), Pattern::period);
  return {case_.type, std::vector<std::byte>(count * size_of(case_.type))};
}

std::uint64_t Data::random(int rank, std::size_t index) const {
  return mix(seed_ + (rank * Pattern::period + index) * 0x9e37'79b9'7f4a'7c15);
}

std::uint64_t Data::turn(int rank, std::size_t index) const { return (rank + index) % case_.peers; }

std::int64_t Data::summand(int rank, std::size_t index) const {
  if (turn(rank, index) >= capacity_) return 0;
  const std::uint64_t bits = random(rank, index);
  const auto magnitude = static_cast<std::int64_t>((bits >> 1) % (max_summand_ + 1));
  return is_signed(case_.type) && (bits & 1) != 0 ? -magnitude : magnitude;
}

// Extended to 64 bits, with its sign if it has one.
std::uint64_t Data::integer(int rank, std::size_t index) const {
  const std::uint64_t bits = random(rank, index);
  if (!case_.shape().reduces) return bits;
  switch (case_.op) {
    case Op::sum:
    case Op::avg:
      return summand(rank, index);
    case Op::prod:
      // A magnitude of at most 2^(digits - 4) from one rank, and of at most 2 from three more.
      if (turn(rank, index) == 0) return bits >> (68 - digits_of(case_.type));
      if (turn(rank, index) > 3) return 1;
      return (1 + (bits & 1)) * (is_signed(case_.type) && (bits & 2) != 0 ? -1 : 1);
    case Op::bit_and:
      return turn(rank, index) < ranks_per_mask ? bits : ~std::uint64_t{0};
    case Op::bit_or:
      return turn(rank, index) < ranks_per_mask ? bits : 0;
    default:
      const std::size_t spare = 64 - 8 * size_of(case_.type);
      return is_signed(case_.type) ? static_cast<std::int64_t>(bits) >> spare : bits >> spare;
  }
}

double Data::real(int rank, std::size_t index) const {
  const std::uint64_t bits = random(rank, index);
  const int fraction_digits = digits_of(case_.type) - 1;
  const double sign = (bits & 1) != 0 ? -1 : 1;
  const double significand =
      1 + std::ldexp(static_cast<double>(bits >> (64 - fraction_digits)), -fraction_digits);
  const int exponent = static_cast<int>((bits >> 1) % 3) - 1;
  if (!case_.shape().reduces || case_.op == Op::min || case_.op == Op::max) {
    return sign * std::ldexp(significand, exponent);
  }
  if (case_.op != Op::prod) return static_cast<double>(summand(rank, index));
  // One factor has a fraction. The others are powers of two, which round nothing.
  if (turn(rank, index) == 0) return sign * significand;
  return turn(rank, index) < ranks_per_product ? std::ldexp(sign, exponent) : sign;
}

Pattern Data::input(int rank) const {
  Pattern pattern = blank();
  generate(pattern, [&](std::size_t index) {
    return is_floating(case_.type) ? encode(case_.type, real(rank, index)) : integer(rank, index);
  });
  return pattern;
}

std::uint64_t Data::integer_result(const std::vector<int>& ranks, std::size_t index) const {
  const auto less = [this](std::uint64_t left, std::uint64_t right) {
    if (!is_signed(case_.type)) return left < right;
    return static_cast<std::int64_t>(left) < static_cast<std::int64_t>(right);
  };
  std::uint64_t result = integer(ranks.front(), index);
  for (std::size_t next = 1; next < ranks.size(); ++next) {
    const std::uint64_t value = integer(ranks[next], index);
    if (case_.op == Op::sum || case_.op == Op::avg) result += value;
    if (case_.op == Op::prod) result *= value;
    if (case_.op == Op::min) result = std::min(result, value, less);
    if (case_.op == Op::max) result = std::max(result, value, less);
    if (case_.op == Op::bit_and) result &= value;
    if (case_.op == Op::bit_or) result |= value;
    if (case_.op == Op::bit_xor) result ^= value;
  }
  return case_.op == Op::avg ? static_cast<std::int64_t>(result) / std::ssize(ranks) : result;
}

double Data::real_result(const std::vector<int>& ranks, std::size_t index) const {
  const auto term = [&](int rank) {
    return real(rank, index) * (case_.op == Op::premul_sum ? scale_of(rank) : 1);
  };
  double result = term(ranks.front());
  for (std::size_t next = 1; next < ranks.size(); ++next) {
    const double value = term(ranks[next]);
    if (case_.op == Op::sum || case_.op == Op::avg || case_.op == Op::premul_sum) result += value;
    if (case_.op == Op::prod) result *= value;
    if (case_.op == Op::min) result = std::min(result, value);
    if (case_.op == Op::max) result = std::max(result, value);
  }
  return case_.op == Op::avg ? result / static_cast<double>(ranks.size()) : result;
}

Pattern Data::reduction(const std::vector<int>& ranks) const {
  Pattern pattern = blank();
  generate(pattern, [&](std::size_t index) {
    return is_floating(case_.type) ? encode(case_.type, real_result(ranks, index))
                                   : integer_result(ranks, index);
  });
  if (case_.op == Op::avg && is_floating(case_.type)) {
    // Two roundings for a division by way of the reciprocal, and two for the truncation in
    // `encode`. A running mean, which float16 keeps, rounds once more for each peer.
    const double rounding = std::ldexp(1, -digits_of(case_.type));
    pattern.relative_tolerance = 4 * rounding;
    if (case_.type == DataType::float16) {
      pattern.absolute_tolerance = static_cast<double>(ranks.size() * max_summand_) * rounding;
    }
  }
  const std::size_t terms = case_.op == Op::avg ? 1 : ranks.size();
  pattern.absolute_tolerance +=
      codec_error(static_cast<double>(terms * max_summand_), ranks.size());
  return pattern;
}

/// The bound of docs/quantization.md for stochastic rounding, with one more rounding to the type.
double Data::codec_error(double magnitude, std::size_t encodings) const {
  if (case_.codec == Codec::none) return 0;
  const bool nibbles = case_.codec == Codec::int4 || case_.codec == Codec::int4_zero_point;
  const double step = case_.codec == Codec::bf16 ? 0x1p-7 : nibbles ? 2.0 / 14 : 2.0 / 254;
  return magnitude * (std::pow(1 + step, encodings) - 1 + std::ldexp(2, -digits_of(case_.type)));
}

Pattern Data::expected(int rank, int part) const {
  if (case_.collective == Collective::scan) return reduction(ranks_below(rank + 1));
  if (case_.shape().reduces) return reduction(ranks_below(case_.peers));
  if (!case_.shape().output_per_rank) {
    return input(case_.shape().rooted ? case_.root : (rank + case_.peers - 1) % case_.peers);
  }
  Pattern pattern = input(part);
  pattern.absolute_tolerance = codec_error(4, 1);
  return pattern;
}

std::size_t Data::count_wrong(int rank, const std::byte* output) const {
  const Collective collective = case_.collective;
  const bool to_root = collective == Collective::reduce || collective == Collective::gather;
  if (to_root && rank != case_.root) return 0;

  const std::size_t first = case_.shape().input_per_rank ? rank * case_.count : 0;
  std::size_t wrong = 0;
  for (int part = 0; part < case_.output_parts(); ++part) {
    wrong +=
        expected(rank, part).count_wrong(output + part * case_.part_bytes(), case_.count, first);
  }
  return wrong;
}

double Data::relative_error(int rank, const std::byte* output) const {
  const std::size_t first = case_.shape().input_per_rank ? rank * case_.count : 0;
  const std::size_t size = size_of(case_.type);
  double error = 0;
  double norm = 0;
  for (int part = 0; part < case_.output_parts(); ++part) {
    const Pattern pattern = expected(rank, part);
    for (std::size_t index = first; index < first + case_.count; ++index, output += size) {
      const double right = decode(case_.type, &pattern.bytes[index % Pattern::period * size]);
      error += std::pow(decode(case_.type, output) - right, 2);
      norm += right * right;
    }
  }
  return norm > 0 ? std::sqrt(error / norm) : 0;
}

}  // namespace ferrule::bench
