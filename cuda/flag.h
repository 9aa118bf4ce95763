// A word of pinned memory by which a stream and the host tell each other that they have come so
// far.
#pragma once

#include <atomic>
#include <cstdint>

namespace ferrule::cuda {

/// The word only counts up, and is used again with the next ticket. So a flag stays raised for
/// whoever looks late. Neither function makes a CUDA call. One without a word is always raised.
struct Flag {
  std::atomic<std::uint32_t>* word = nullptr;
  std::uint32_t ticket = 0;

  [[nodiscard]] bool is_raised() const {
    return word == nullptr ||
           static_cast<std::int32_t>(word->load(std::memory_order_acquire) - ticket) >= 0;
  }
  void raise() const {
    if (word != nullptr) word->store(ticket);
  }
};

}  // namespace ferrule::cuda
