#include "collectives/runtime/executors.h"

#include <algorithm>

#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

/// A millisecond or two of copying, after which the reactor serves its sockets again.
constexpr std::size_t restored_bytes_per_turn = 8 * mib;
/// How often to look whether the kernel has let go: of a caller's memory, and of our own slots.
constexpr Duration caller_interval = 1ms;
constexpr Duration slot_interval = 100ms;

}  // namespace

Executors::Executors(Reactor& reactor)
    : reactor_(reactor), timer_(reactor, [this] { wind_up(); }) {}

void Executors::end_epoch(bool fenced) noexcept {
  entries_.back().ended = true;
  entries_.back().fenced = fenced;
  wind_up();
}

void Executors::on_fence() {
  const auto oldest = std::find_if(entries_.begin(), entries_.end(), std::mem_fn(&Entry::fenced));
  if (oldest != entries_.end()) oldest->fenced = false;
  wind_up();
}

void Executors::clear() {
  timer_.cancel();
  entries_.clear();
}

void Executors::wind_up() noexcept {
  const auto is_pinned = [this](std::span<const std::byte> memory) {
    return reactor_.pins(memory);
  };
  const bool slots_pinned = reactor_.has_orphans();
  std::size_t budget = restored_bytes_per_turn;
  holds_calls_ = false;
  entries_.remove_if([&](Entry& entry) {
    if (!entry.ended) return false;
    const bool restored = entry.executor.restore(budget, is_pinned);
    holds_calls_ = holds_calls_ || !restored;
    return restored && !entry.fenced && !slots_pinned;
  });
  if (holds_calls_ || slots_pinned) {
    timer_.fire_by(Clock::now() + (budget == 0    ? Duration::zero()
                                   : holds_calls_ ? caller_interval
                                                  : slot_interval));
  }
}

}  // namespace ferrule
