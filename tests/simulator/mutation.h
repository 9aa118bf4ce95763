// The switch in the copies of the protocol that mutations.cmake makes.
#pragma once

#include <cstdlib>
#include <string_view>

namespace ferrule {

/// Whether the environment variable WITHOUT_RULE takes that rule out of the protocol.
inline bool without(std::string_view rule) {
  static const char* const chosen = std::getenv("WITHOUT_RULE");
  return chosen != nullptr && rule == chosen;
}

}  // namespace ferrule
