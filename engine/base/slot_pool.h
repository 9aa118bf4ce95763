// Reusable memory for slices, so that the data path neither allocates nor touches fresh pages.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/base/counters.h"
#include "engine/base/memory.h"

namespace ferrule {

inline constexpr std::size_t max_slot_bytes = 512 * kib;

class SlotPool;

struct ReturnSlot {
  SlotPool* pool = nullptr;
  std::size_t size_class = 0;
  void operator()(std::byte* data) const;
};

/// Goes back to its pool when dropped, which must happen on the pool's reactor.
using Slot = std::unique_ptr<std::byte, ReturnSlot>;

/// Slots come in powers of two, cut from huge pages. The one returned last is handed out first,
/// since it is the likeliest to be in cache.
class SlotPool {
 public:
  /// `held_bytes` counts the pool's memory.
  explicit SlotPool(Counter& held_bytes) : held_bytes_(held_bytes) {}
  SlotPool(const SlotPool&) = delete;
  SlotPool& operator=(const SlotPool&) = delete;

  /// Gives the pool its first page, which `trim` leaves, and returns it for registration.
  Result<std::span<std::byte>> grow(std::size_t bytes);

  /// Empty if memory is exhausted. `bytes` is at most `max_slot_bytes`.
  [[nodiscard]] Slot take(std::size_t bytes);

  /// Adds memory that is pinned for copies with a device. Only `take_pinned` hands it out. It is
  /// borrowed until `clear`, and only the first that is not empty counts.
  void add_pinned(std::span<std::byte> memory);
  /// A pinned slot if more than that share of them is free, and otherwise as `take`.
  [[nodiscard]] Slot take_pinned(std::size_t bytes, double share_to_leave);

  /// Frees the pages of which no slot has been in use since the last call.
  void trim();
  [[nodiscard]] bool can_shrink() const { return pages_.size() > (reserved_ != nullptr ? 1 : 0); }
  /// Frees all pages. No slot may be out.
  void clear();

 private:
  friend ReturnSlot;

  struct Page {
    Memory memory;
    std::size_t slots = 0;
    std::size_t unused_slots = 0;  ///< Counted by `trim`.
  };

  struct FreeList {
    std::vector<std::byte*> slots;  ///< It has room for all that were cut.
    std::size_t cut = 0;
    std::size_t untouched = 0;  ///< How many at the bottom have lain there since `trim`.
  };

  /// No slot is as small as 2^0 bytes, so the pinned ones have that list. All are of the largest
  /// size.
  static constexpr std::size_t pinned_class = 0;

  Result<void> add_page(std::size_t size);
  Page& page_of(const std::byte* slot) { return std::prev(pages_.upper_bound(slot))->second; }

  Counter& held_bytes_;
  std::map<const std::byte*, Page> pages_;
  const std::byte* reserved_ = nullptr;
  std::span<std::byte> uncut_;
  std::array<FreeList, std::bit_width(max_slot_bytes)> free_;
};

inline void ReturnSlot::operator()(std::byte* data) const {
  pool->free_[size_class].slots.push_back(data);
}

}  // namespace ferrule
