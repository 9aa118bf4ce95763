// One channel's pools, which outlast epochs and shrink when they go unused.
#pragma once

#include <functional>

#include "engine/base/slot_pool.h"
#include "engine/loop/events.h"

namespace ferrule {

class ChannelMemory {
 public:
  /// Pages that go unused for `trim_interval` are freed. `is_busy` says whether a job is running.
  ChannelMemory(Reactor& reactor, Duration trim_interval, std::function<bool()> is_busy);

  /// A job has started, and may grow the pools.
  void note_use() {
    if (!timer_.is_set()) timer_.fire_by(Clock::now() + trim_interval_);
  }
  void clear();

  SlotPool slots;
  SlotPool undo_pages;

 private:
  void trim();

  Duration trim_interval_;
  std::function<bool()> is_busy_;
  Timer timer_;
};

}  // namespace ferrule
