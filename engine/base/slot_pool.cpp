#include "engine/base/slot_pool.h"

#include <algorithm>

#include "engine/base/diagnostics.h"

namespace ferrule {

Result<void> SlotPool::add_page(std::size_t size) {
  auto memory = Memory::allocate(size);
  if (!memory) return memory.error();
  const std::span<std::byte> bytes = memory->bytes();
  pages_.emplace(bytes.data(), Page{std::move(*memory)});
  held_bytes_ += bytes.size();
  uncut_ = bytes;
  return {};
}

Result<std::span<std::byte>> SlotPool::grow(std::size_t bytes) {
  if (const auto grown = add_page(bytes); !grown) return grown.error();
  reserved_ = uncut_.data();
  return uncut_;
}

Slot SlotPool::take(std::size_t bytes) {
  FERRULE_ASSERT(bytes <= max_slot_bytes);
  const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 64));
  const auto size_class = static_cast<std::size_t>(std::countr_zero(size));
  FreeList& free = free_[size_class];
  if (free.slots.empty()) {
    if (uncut_.size() < size && !add_page(huge_page_bytes)) return nullptr;
    // A slot comes back from a destructor, which must not allocate.
    free.slots.reserve(std::bit_ceil(free.cut + 1));
    free.slots.push_back(uncut_.data());
    ++free.cut;
    ++page_of(uncut_.data()).slots;
    uncut_ = uncut_.subspan(size);
  }
  Slot slot(free.slots.back(), ReturnSlot{this, size_class});
  free.slots.pop_back();
  free.untouched = std::min(free.untouched, free.slots.size());
  return slot;
}

void SlotPool::add_pinned(std::span<std::byte> memory) {
  FreeList& free = free_[pinned_class];
  if (free.cut > 0) return;
  free.slots.reserve(memory.size() / max_slot_bytes);
  while ((free.cut + 1) * max_slot_bytes <= memory.size()) {
    free.slots.push_back(memory.data() + free.cut++ * max_slot_bytes);
  }
  held_bytes_ += free.cut * max_slot_bytes;
}

Slot SlotPool::take_pinned(std::size_t bytes, double share_to_leave) {
  FERRULE_ASSERT(bytes <= max_slot_bytes);
  FreeList& free = free_[pinned_class];
  if (static_cast<double>(free.slots.size()) <= share_to_leave * static_cast<double>(free.cut)) {
    return take(bytes);
  }
  Slot slot(free.slots.back(), ReturnSlot{this, pinned_class});
  free.slots.pop_back();
  return slot;
}

void SlotPool::trim() {
  const auto pageable = std::span(free_).subspan(pinned_class + 1);
  for (auto& [start, page] : pages_) page.unused_slots = 0;
  for (const FreeList& free : pageable) {
    for (const std::byte* slot : std::span(free.slots).first(free.untouched)) {
      ++page_of(slot).unused_slots;
    }
  }
  const auto is_unused = [&](const Page& page) {
    return page.unused_slots == page.slots && page.memory.data() != reserved_;
  };
  for (FreeList& free : pageable) {
    free.cut -=
        std::erase_if(free.slots, [&](std::byte* slot) { return is_unused(page_of(slot)); });
    free.untouched = free.slots.size();
  }
  if (uncut_.empty() || is_unused(page_of(uncut_.data()))) uncut_ = {};
  held_bytes_ -= huge_page_bytes *
                 std::erase_if(pages_, [&](const auto& entry) { return is_unused(entry.second); });
}

void SlotPool::clear() {
  for (const auto& [start, page] : pages_) held_bytes_ -= page.memory.size();
  held_bytes_ -= free_[pinned_class].cut * max_slot_bytes;
  pages_.clear();
  reserved_ = nullptr;
  uncut_ = {};
  free_ = {};
}

}  // namespace ferrule
