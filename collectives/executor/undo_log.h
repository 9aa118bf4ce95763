// The bytes that an in-place call has overwritten so far.
#pragma once

#include <vector>

#include "engine/base/slot_pool.h"

namespace ferrule {

class UndoLog {
 public:
  /// Also a good amount to save and then reduce at a time: it is still in cache for the second.
  static constexpr std::size_t page_bytes = 64 * kib;

  explicit UndoLog(SlotPool& pool) : pool_(&pool) {}

  /// Room for `total_bytes` is taken from the pool page by page, as it is needed.
  void begin(std::size_t total_bytes);
  /// Gives the pages back, after which it can begin again.
  void clear();

  struct Piece {
    std::byte* original;
    std::span<const std::byte> copy;
    bool on_device;
  };

  /// `data` is `original`, or its copy on the host if that is on a device. False if memory is
  /// exhausted.
  [[nodiscard]] bool save(std::byte* original, const std::byte* data, std::size_t bytes);
  /// Those that have not been put back.
  [[nodiscard]] std::span<const Piece> pieces() const { return pieces_; }
  template <class Predicate>
  void forget_if(Predicate is_unwanted) {
    std::erase_if(pieces_, is_unwanted);
  }
  /// Puts up to about `budget` bytes of host memory back, and deducts them.
  void restore(std::size_t& budget) noexcept;

 private:
  SlotPool* pool_;
  std::size_t total_bytes_ = 0;
  std::vector<Slot> pages_;
  std::span<std::byte> room_;
  std::vector<Piece> pieces_;
};

}  // namespace ferrule
