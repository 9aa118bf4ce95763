// The loans of small calls, which are taken and given back without a lock or an allocation.
//
// Each is one word of a table that fits a cache line. A loan is written down first, and only then
// compared with the others. So of two that conflict, at least one sees the other.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

namespace ferrule {

class SmallLoans {
 public:
  /// Returns its place. Empty if the table is full, or the range does not fit a word.
  std::optional<std::size_t> add(std::span<const std::byte> range, bool writes) {
    const auto start = reinterpret_cast<std::uintptr_t>(range.data());
    if (start >> address_bits != 0 || range.size() >> size_bits != 0) return std::nullopt;
    const std::uint64_t word = (start << size_bits | range.size()) << 1 | std::uint64_t{writes};
    for (std::size_t place = 0; place < words_.size(); ++place) {
      std::uint64_t empty = 0;
      if (words_[place].load(std::memory_order_relaxed) == 0 &&
          words_[place].compare_exchange_strong(empty, word)) {
        return place;
      }
    }
    return std::nullopt;
  }

  void remove(std::size_t place) { words_[place] = 0; }

  /// Whether a loan other than the one at `own_place` overlaps the range, and either writes.
  [[nodiscard]] bool conflicts(std::span<const std::byte> range, bool writes,
                               std::optional<std::size_t> own_place = {}) const {
    const auto first = reinterpret_cast<std::uintptr_t>(range.data());
    for (std::size_t place = 0; place < words_.size(); ++place) {
      const std::uint64_t word = words_[place];
      if (word == 0 || place == own_place || !(writes || (word & 1) != 0)) continue;
      const std::uint64_t start = word >> (size_bits + 1);
      const std::uint64_t size = word >> 1 & ((1U << size_bits) - 1);
      if (start < first + range.size() && first < start + size) return true;
    }
    return false;
  }

 private:
  static constexpr int address_bits = 48;
  static constexpr int size_bits = 15;

  alignas(64) std::array<std::atomic<std::uint64_t>, 8> words_{};
};

}  // namespace ferrule
