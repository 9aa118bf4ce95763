#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "engine/base/clock.h"

namespace ferrule {

/// Is set once, and can be waited for with a deadline. Whoever sets it keeps it alive meanwhile.
class Latch {
 public:
  void set() {
    {
      const std::lock_guard lock(mutex_);
      set_.store(true, std::memory_order_release);
    }
    changed_.notify_all();
  }

  [[nodiscard]] bool is_set() const { return set_.load(std::memory_order_acquire); }

  /// Returns whether it is set.
  bool wait_until(TimePoint deadline) const {
    if (is_set()) return true;
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [this] { return is_set(); });
  }

 private:
  std::atomic<bool> set_{false};
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
};

}  // namespace ferrule
