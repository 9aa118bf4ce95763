#include "collectives/executor/undo_log.h"

#include <algorithm>
#include <cstring>

#include "simd/reduce.h"

namespace ferrule {
namespace {

/// Up to here the copy is cheapest in cache, where the next call finds its pages again.
constexpr std::size_t cached_undo_bytes = 512 * kib;

}  // namespace

void UndoLog::clear() {
  pages_.clear();
  pieces_.clear();
  room_ = {};
}

void UndoLog::begin(std::size_t total_bytes) {
  total_bytes_ = total_bytes;
  const std::size_t pages = (total_bytes + page_bytes - 1) / page_bytes;
  pages_.reserve(pages);
  pieces_.reserve(2 * pages);
}

bool UndoLog::save(std::byte* original, const std::byte* data, std::size_t bytes) {
  while (bytes > 0) {
    if (room_.empty()) {
      const std::size_t size = std::min(total_bytes_, page_bytes);
      Slot page = pool_->take(size);
      if (!page) return false;
      room_ = {pages_.emplace_back(std::move(page)).get(), size};
    }
    const auto copy = room_.first(std::min(bytes, room_.size()));
    if (total_bytes_ <= cached_undo_bytes) {
      std::memcpy(copy.data(), data, copy.size());
    } else {
      simd::copy_past_cache(copy.data(), data, copy.size());
    }
    pieces_.push_back({original, copy, original != data});
    original += copy.size();
    room_ = room_.subspan(copy.size());
    data += copy.size();
    bytes -= copy.size();
  }
  return true;
}

void UndoLog::restore(std::size_t& budget) noexcept {
  for (; budget > 0 && !pieces_.empty(); pieces_.pop_back()) {
    const auto& [original, copy, on_device] = pieces_.back();
    if (on_device) continue;
    std::memcpy(original, copy.data(), copy.size());
    budget -= std::min(budget, copy.size());
  }
}

}  // namespace ferrule
