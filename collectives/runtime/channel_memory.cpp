#include "collectives/runtime/channel_memory.h"

#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

/// Small, since all of a user's processes share a memlock limit that is usually 8 MiB.
constexpr std::size_t registered_bytes = 2 * mib;

}  // namespace

ChannelMemory::ChannelMemory(Reactor& reactor, Duration trim_interval,
                             std::function<bool()> is_busy)
    : slots(reactor.counters().staging_bytes),
      undo_pages(reactor.counters().undo_bytes),
      trim_interval_(trim_interval),
      is_busy_(std::move(is_busy)),
      timer_(reactor, [this] { trim(); }) {
  if (Offload* offload = reactor.offload()) {
    if (const auto memory = slots.grow(registered_bytes)) offload->register_memory(*memory);
  }
}

void ChannelMemory::clear() {
  timer_.cancel();
  slots.clear();
  undo_pages.clear();
}

void ChannelMemory::trim() {
  slots.trim();
  undo_pages.trim();
  if (slots.can_shrink() || undo_pages.can_shrink() || is_busy_()) {
    timer_.fire_by(Clock::now() + trim_interval_);
  }
}

}  // namespace ferrule
