// The fuzzer's bytes, read as a series of choices. Past their end every choice is zero.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/net/frame.h"

namespace ferrule::fuzz {

class Input {
 public:
  Input(const std::uint8_t* data, std::size_t size) : rest_(data, size) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  std::span<const std::byte> bytes(std::size_t most) {
    const auto taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return std::as_bytes(taken);
  }

  std::uint64_t raw(std::size_t width) {
    std::uint64_t value = 0;
    for (const std::byte byte : bytes(width)) value = value << 8 | static_cast<std::uint8_t>(byte);
    return value;
  }

  std::size_t below(std::size_t limit) { return raw(limit <= 256 ? 1 : 3) % limit; }
  bool flag() { return below(2) == 1; }
  /// False for most bytes, zero among them.
  bool rarely() { return below(8) == 7; }

  /// Mostly one that means something: small, remembered, or at a power of two.
  std::uint64_t number() {
    const std::uint64_t choice = raw(1);
    if (choice < 128) return choice % 8;
    if (choice < 208 && !known_.empty()) return known_[known_.size() - 1 - choice % known_.size()];
    if (choice < 240) return (std::uint64_t{2} << below(64)) + choice % 3 - 1;
    return raw(choice % 8 + 1);
  }

  /// Lets `number` return an id or digest that could never be guessed.
  void remember(std::uint64_t value) {
    if (std::find(known_.begin(), known_.end(), value) == known_.end()) known_.push_back(value);
  }

  /// Changes one field that a stream passes on unchecked.
  void mutate(FrameHeader& header) {
    const std::size_t field = below(6);
    const std::uint64_t value = number();
    if (field == 0) header.kind = static_cast<FrameKind>(value + below(8));
    if (field == 1) header.length = value;
    if (field == 2) header.call = value;
    if (field == 3) header.digest = value;
    if (field == 4) header.wave = static_cast<std::uint32_t>(value);
    if (field == 5) header.tag = static_cast<std::uint32_t>(value);
  }

  FrameHeader header() {
    FrameHeader header{.kind = static_cast<FrameKind>(below(16))};
    for (std::size_t changes = below(5); changes > 0; --changes) mutate(header);
    return header;
  }

 private:
  std::span<const std::uint8_t> rest_;
  std::vector<std::uint64_t> known_;
};

}  // namespace ferrule::fuzz
