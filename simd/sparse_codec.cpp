#include "simd/sparse_codec.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "simd/sparse_kernels.h"

namespace ferrule::simd {
namespace {

constexpr std::uint32_t infinity_bits = 0x7F800000;

/// These order as the magnitudes do, with NaN last.
std::uint32_t magnitude_bits(float value) {
  return std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFF;
}

/// The magnitudes that a chunk's codes stand for: evenly spaced, from `low` to `high`.
class Levels {
 public:
  Levels(float low, float high, std::uint32_t value_bits)
      : low_(low),
        high_(high),
        last_((1U << (value_bits - 1)) - 1),
        step_((high - low) / static_cast<float>(last_)) {}

  static Levels read(const std::byte* wire, std::uint32_t value_bits) {
    float ends[2];
    std::memcpy(ends, wire, sizeof ends);
    return {ends[0], ends[1], value_bits};
  }
  void write(std::byte* wire) const {
    const float ends[] = {low_, high_};
    std::memcpy(wire, ends, sizeof ends);
  }

  /// The lowest bit of a code is the sign.
  [[nodiscard]] std::uint32_t code_of(float value) const {
    const float steps = step_ > 0 ? (std::abs(value) - low_) / step_ + 0.5F : 0;
    const float level = std::clamp(steps, 0.0F, static_cast<float>(last_));
    return static_cast<std::uint32_t>(level) << 1 | std::uint32_t{value < 0};
  }
  [[nodiscard]] float value_of(std::uint32_t code) const {
    const float magnitude = std::min(low_ + static_cast<float>(code >> 1) * step_, high_);
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) ^ code << 31);
  }

 private:
  float low_;
  float high_;
  std::uint32_t last_;
  float step_;
};

/// Two levels are the means of the magnitudes below and above the mean of all. More levels span
/// the whole range.
Levels levels_for(const float* values, std::span<const std::uint32_t> kept, std::uint32_t bits) {
  if (kept.empty()) return {0, 0, bits};
  float least = std::numeric_limits<float>::max();
  float greatest = 0;
  double sum = 0;
  for (const std::uint32_t index : kept) {
    const float magnitude = std::abs(values[index]);
    least = std::min(least, magnitude);
    greatest = std::max(greatest, magnitude);
    sum += magnitude;
  }
  if (bits > 2) return {least, greatest, bits};
  const auto count = static_cast<double>(kept.size());
  double sums[2] = {};
  double counts[2] = {};
  for (const std::uint32_t index : kept) {
    const double magnitude = std::abs(values[index]);
    const bool is_above = magnitude * count > sum;
    sums[is_above] += magnitude;
    counts[is_above] += 1;
  }
  if (counts[0] == 0 || counts[1] == 0) return {least, greatest, bits};
  return {static_cast<float>(sums[0] / counts[0]), static_cast<float>(sums[1] / counts[1]), bits};
}

/// The `wanted` largest magnitudes that are not zero, in the order of their indices. Among equal
/// ones the first win.
std::span<std::uint32_t> choose(const SparseKernels& kernels, std::uint32_t* indices,
                                const float* values, std::size_t wanted) {
  std::uint32_t threshold = 0;
  std::size_t above = 0;  // How many are greater than any threshold that is still possible.
  for (std::uint32_t bit = 1U << 30; bit > 0; bit /= 2) {
    const std::size_t count = kernels.count_at_least(values, threshold | bit);
    if (count == wanted) return {indices, kernels.find_at_least(indices, values, threshold | bit)};
    if (count > wanted) {
      threshold |= bit;
    } else {
      above = count;
    }
  }
  const std::span found(indices, kernels.find_at_least(indices, values, std::max(threshold, 1U)));
  std::size_t ties = wanted - above;
  std::size_t count = 0;
  for (const std::uint32_t index : found) {
    if (magnitude_bits(values[index]) == threshold) {
      if (ties == 0) continue;
      --ties;
    }
    indices[count++] = index;
  }
  return found.first(count);
}

/// Calls `visit(index, code)` for each entry, until one is not valid. It reads each byte once, so
/// what it checks is what it uses, even in memory that another process writes.
template <class Visit>
bool for_each_entry(Sparsity sparsity, const std::byte* wire, std::size_t count, Visit visit) {
  const std::uint32_t low_bits = sparsity.low_bits();
  const std::uint32_t entry_bits = low_bits + sparsity.value_bits;
  const std::byte* entries = wire + Sparsity::header_bytes;
  const std::span map(entries + sparsity.entries_bytes(), sparsity.map_bytes());
  const std::size_t most = sparsity.kept_of(count);
  std::uint64_t pending = 0;
  std::uint32_t pending_bits = 0;
  std::size_t number = 0;
  std::size_t least_index = 0;
  for (std::size_t start = 0; start < map.size(); start += sizeof(std::uint64_t)) {
    std::uint64_t marks = 0;
    std::memcpy(&marks, &map[start], std::min(sizeof marks, map.size() - start));
    for (; marks != 0; marks &= marks - 1, ++number) {
      if (number == most) return false;
      for (; pending_bits < entry_bits; pending_bits += 8) {
        pending |= std::to_integer<std::uint64_t>(*entries++) << pending_bits;
      }
      const auto entry = static_cast<std::uint32_t>(pending & ((1U << entry_bits) - 1));
      pending >>= entry_bits;
      pending_bits -= entry_bits;
      const std::size_t high = 8 * start + std::countr_zero(marks) - number;
      const std::size_t index = high << low_bits | (entry & ((1U << low_bits) - 1));
      if (index < least_index || index >= count) return false;
      least_index = index + 1;
      visit(index, entry >> low_bits);
    }
  }
  return true;
}

}  // namespace

void encode_chunk(Sparsity sparsity, std::byte* wire, float* values, std::size_t count) {
  const SparseKernels& kernels = sparse_kernels();
  const std::size_t most = sparsity.kept_of(count);
  std::uint32_t indices[chunk_values];
  // What is not finite goes first, as NaN, and the chunk's other values wait in the residual.
  const std::span special(indices, kernels.find_at_least(indices, values, infinity_bits));
  const auto kept = special.empty() ? choose(kernels, indices, values, most)
                                    : special.first(std::min(most, special.size()));
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  const Levels levels = special.empty() ? levels_for(values, kept, sparsity.value_bits)
                                        : Levels(nan, nan, sparsity.value_bits);

  std::memset(wire, 0, sparsity.bytes_of(count));
  levels.write(wire);
  std::byte* entries = wire + Sparsity::header_bytes;
  std::byte* const map = entries + sparsity.entries_bytes();
  const std::uint32_t low_bits = sparsity.low_bits();
  std::uint64_t pending = 0;
  std::uint32_t pending_bits = 0;
  for (std::size_t number = 0; const std::uint32_t index : kept) {
    const std::uint32_t code = levels.code_of(values[index]);
    values[index] -= levels.value_of(code);
    const std::size_t mark = (index >> low_bits) + number++;
    map[mark / 8] |= std::byte{1} << mark % 8;
    pending |= std::uint64_t{code << low_bits | (index & ((1U << low_bits) - 1))} << pending_bits;
    for (pending_bits += low_bits + sparsity.value_bits; pending_bits >= 8; pending_bits -= 8) {
      *entries++ = static_cast<std::byte>(pending);
      pending >>= 8;
    }
  }
  if (pending_bits > 0) *entries = static_cast<std::byte>(pending);
  for (const std::uint32_t index : special) values[index] = 0;
}

void add_chunk(Sparsity sparsity, std::byte* values, const std::byte* wire, std::size_t count) {
  const Levels levels = Levels::read(wire, sparsity.value_bits);
  for_each_entry(sparsity, wire, count, [&](std::size_t index, std::uint32_t code) {
    float sum = 0;
    std::memcpy(&sum, values + index * sizeof sum, sizeof sum);
    sum += levels.value_of(code);
    // CPUs disagree on the sign and the payload of a NaN.
    if (std::isnan(sum)) sum = std::numeric_limits<float>::quiet_NaN();
    std::memcpy(values + index * sizeof sum, &sum, sizeof sum);
  });
}

bool has_valid_indices(Sparsity sparsity, const std::byte* wire, std::size_t count) {
  for (std::size_t first = 0; first < count; first += chunk_values) {
    if (!for_each_entry(sparsity, wire + sparsity.bytes_of(first),
                        std::min(chunk_values, count - first), [](auto...) {})) {
      return false;
    }
  }
  return true;
}

}  // namespace ferrule::simd
