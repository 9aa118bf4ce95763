// The process's record of borrowed memory, which makes borrows checked across all communicators.
#pragma once

#include <ferrule/result.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

namespace ferrule {

/// Keeps a range from being lent in a conflicting way until it is dropped.
class Loan {
 public:
  enum class Access : std::uint8_t { read, write, none };

  /// Fails if the range overlaps another loan, unless both only read.
  static Result<Loan> take(std::span<const std::byte> range, Access access);

  /// For a call that is ordered on a stream, behind which later calls are safe. It fails as `take`
  /// does, and then only keeps a `DeviceBuffer` from being freed.
  static Result<Loan> keep_alive(std::span<const std::byte> range, Access access);

  /// Whether any loan from `take` overlaps the range.
  static bool covers(std::span<const std::byte> range);

  Loan() = default;
  Loan(Loan&& other) noexcept
      : range_(std::exchange(other.range_, {})), access_(other.access_), place_(other.place_) {}
  Loan& operator=(Loan&& other) noexcept {
    Loan taken(std::move(other));
    std::swap(range_, taken.range_);
    std::swap(access_, taken.access_);
    std::swap(place_, taken.place_);
    return *this;
  }
  ~Loan() {
    if (!range_.empty()) give_back();
  }

 private:
  void give_back();

  std::span<const std::byte> range_;
  Access access_ = Access::read;
  std::optional<std::size_t> place_;  // Among the `SmallLoans`, if it is one.
};

}  // namespace ferrule
