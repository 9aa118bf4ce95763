// What a bundle sends before each of its frames, or alone.
#pragma once

#include <cstdint>

namespace ferrule {

struct Envelope {
  enum class Content : std::uint8_t { none, ordered, bulk };

  Content content = Content::none;
  std::uint64_t number = 0;         ///< Among the frames of that content.
  std::uint32_t ordered_taken = 0;  ///< How many the sender has taken, modulo 2^32.
  std::uint8_t streams_wanted = 0;
  bool busy = false;  ///< The sender waits for acknowledgements.
};

}  // namespace ferrule
