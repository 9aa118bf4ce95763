#include "collectives/runtime/stream_gates.h"

#include <algorithm>

#include "cuda/runtime.h"

namespace ferrule {
namespace {

/// A stream gets from one small call to the next in less than this. epoll cannot sleep for less
/// than a millisecond.
constexpr Duration gate_spin_time = std::chrono::microseconds(200);

}  // namespace

void StreamGates::add(cuda::Flag flag, std::uint64_t key) {
  closed_.push_back({flag, key});
  expect_soon();
}

void StreamGates::expect_soon() {
  if (closed_.empty()) return;
  last_news_ = Clock::now();
  timer_.fire_by(last_news_);
}

void StreamGates::clear() {
  closed_.clear();
  timer_.cancel();
}

void StreamGates::look() {
  // `on_open_` neither adds a gate nor clears them.
  std::erase_if(closed_, [&](const Gate& gate) {
    const bool is_open = gate.flag.is_raised();
    if (is_open) on_open_(gate.key);
    return is_open;
  });
  if (closed_.empty()) return;
  const TimePoint now = Clock::now();
  const Duration waited = now - last_news_;
  timer_.fire_by(waited < gate_spin_time ? now : now + cuda::pause_after(waited));
}

}  // namespace ferrule
