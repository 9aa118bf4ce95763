// Seeded inputs, and the results that they must give. The reference is scalar code that shares
// nothing with the libraries. The inputs are chosen so that no sum or product rounds or overflows
// in any order, which makes every result but a floating average exact.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bench/harness/case.h"

namespace ferrule::bench {

/// An endless sequence of elements that repeats, so that filling and checking run at the speed of
/// memory. The period is prime: a slice that lands some slices off meets other values.
struct Pattern {
  static constexpr std::size_t period = 65521;

  DataType type;
  std::vector<std::byte> bytes;  ///< One period, or as much of it as the case can reach.
  double relative_tolerance = 0;
  double absolute_tolerance = 0;

  void fill(std::byte* data, std::size_t count) const;
  /// Compares `count` elements with the sequence from its element `first` on.
  [[nodiscard]] std::size_t count_wrong(const std::byte* data, std::size_t count,
                                        std::size_t first = 0) const;
};

class Data {
 public:
  Data(const Case& what, std::uint64_t seed);

  [[nodiscard]] Pattern input(int rank) const;
  /// The reduction of the inputs of `ranks`.
  [[nodiscard]] Pattern reduction(const std::vector<int>& ranks) const;
  /// The elements of `rank`'s output that differ from what the collective must leave there.
  [[nodiscard]] std::size_t count_wrong(int rank, const std::byte* output) const;

  /// How far that output is from it in the L2 norm, over the norm of the right one.
  [[nodiscard]] double relative_error(int rank, const std::byte* output) const;

 private:
  [[nodiscard]] Pattern blank() const;
  [[nodiscard]] Pattern expected(int rank, int part) const;
  [[nodiscard]] double codec_error(double magnitude, std::size_t encodings) const;
  [[nodiscard]] std::uint64_t random(int rank, std::size_t index) const;
  [[nodiscard]] std::uint64_t turn(int rank, std::size_t index) const;
  [[nodiscard]] std::int64_t summand(int rank, std::size_t index) const;
  [[nodiscard]] std::uint64_t integer(int rank, std::size_t index) const;
  [[nodiscard]] double real(int rank, std::size_t index) const;
  [[nodiscard]] std::uint64_t integer_result(const std::vector<int>& ranks,
                                             std::size_t index) const;
  [[nodiscard]] double real_result(const std::vector<int>& ranks, std::size_t index) const;

  Case case_;
  std::uint64_t seed_;
  std::uint64_t capacity_;  ///< The most that the magnitudes of the summands may add up to.
  std::uint64_t max_summand_;
};

}  // namespace ferrule::bench
