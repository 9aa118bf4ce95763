// What a forked child, such as a data loader's worker, must know and must let go of.
#pragma once

#include <cstdint>

namespace ferrule {

/// Tells the copy of an object in a forked child, which has none of its threads, from the original.
class Birthplace {
 public:
  Birthplace();
  [[nodiscard]] bool is_parent_process() const;

 private:
  std::uint64_t forks_;
};

/// In a child that is forked from now on, the descriptor stands for /dev/null.
void close_on_fork(int descriptor);
/// Undoes that. It must come before the descriptor is closed.
void keep_on_fork(int descriptor);

}  // namespace ferrule
