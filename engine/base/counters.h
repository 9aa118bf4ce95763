#pragma once

#include <atomic>
#include <cstdint>

namespace ferrule {

/// Written by one thread at a time, read by any.
class Counter {
 public:
  void operator+=(std::uint64_t amount) { value_.store(get() + amount, std::memory_order_relaxed); }
  void operator-=(std::uint64_t amount) { value_.store(get() - amount, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

/// One reactor's share of `Statistics`.
struct Counters {
  Counter registered_sends;
  Counter registered_receives;
  Counter zero_copy_sends;
  Counter zero_copy_dropped;
  Counter shared_memory_bytes;
  Counter staging_bytes;
  Counter undo_bytes;
  Counter bytes_sent;
  Counter failovers;
  Counter resent_frames;
  Counter corrupt_frames;
  Counter lent_sends;
  Counter single_copy_bytes;
  Counter kept_links;
};

}  // namespace ferrule
