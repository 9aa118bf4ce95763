#pragma once

#include <sys/random.h>

#include <cstdint>

namespace ferrule {

/// From the kernel's generator, and never 0.
inline std::uint64_t random_id() {
  std::uint64_t id = 0;
  while (id == 0) (void)!::getrandom(&id, sizeof(id), 0);
  return id;
}

}  // namespace ferrule
