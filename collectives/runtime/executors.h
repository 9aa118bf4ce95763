// A channel's executors: that of the current epoch, and those of past ones that still have work to
// do.
//
// An epoch ends at once, so that heartbeats and the next epoch go on. But its calls' inputs are
// restored a few megabytes at a time, and its memory may still be read by a zero-copy packet in a
// transmit queue, or by a copy with a device. Its executor stays until all of that is over.
#pragma once

#include <list>

#include "collectives/executor/executor.h"
#include "engine/loop/events.h"

namespace ferrule {

class Executors {
 public:
  explicit Executors(Reactor& reactor);

  /// The previous epoch must have ended.
  template <class... Arguments>
  Executor& begin_epoch(Arguments&&... arguments) {
    return entries_.emplace_back(std::forward<Arguments>(arguments)...).executor;
  }
  /// The current executor has been rolled back. If `fenced`, it stays until `on_fence` at least.
  void end_epoch(bool fenced) noexcept;
  /// The device copies of the oldest fenced epoch have ended.
  void on_fence();

  /// Whether the memory of some call has yet to go back to its caller.
  [[nodiscard]] bool holds_calls() const { return holds_calls_; }
  /// Needs that no call is held, and that no copy with a device is under way.
  void clear();

 private:
  struct Entry {
    template <class... Arguments>
    explicit Entry(Arguments&&... arguments) : executor(std::forward<Arguments>(arguments)...) {}

    Executor executor;
    bool ended = false;
    bool fenced = false;
  };

  void wind_up() noexcept;

  Reactor& reactor_;
  Timer timer_;
  bool holds_calls_ = false;
  std::list<Entry> entries_;
};

}  // namespace ferrule
