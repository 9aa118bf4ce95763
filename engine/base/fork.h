// What a forked child, such as a data loader's worker, must know and must let go of.
#pragma once

#include <cstdint>

namespace ferrule {

/// Tells the copy of an object in a forked child, which has none of its threads, from the original.
class Birthplace {
 public:
  Birthplace();
  [[nodiscard]] bool is_in_forked_child() const;

 private:
  std::uint64_t forks_;
};

struct Closing;

/// Holds off `fork` while it exists, so that no child sees a descriptor that is open and unmarked.
class ForkBarrier {
 public:
  ForkBarrier();
  ForkBarrier(const ForkBarrier&) = delete;
  ForkBarrier& operator=(const ForkBarrier&) = delete;
  ~ForkBarrier();

  /// In a child, a marked descriptor stands for /dev/null. Unmark it when it is closed. Only
  /// marking allocates.
  void mark(int descriptor, bool marked);

 private:
  Closing& closing_;
};

}  // namespace ferrule
