// The process's pinned memory for stream-ordered calls, and the flags of those calls.
//
// A call holds a range until its stream has raised the call's last flag. A later call on the same
// stream may have the same range at once, since the stream keeps the two apart. So the arena grows
// with the size of the calls and the number of streams, and not with the length of a queue.
//
// It never shrinks while it is in use, since unpinning waits for all of a device's streams.
#pragma once

#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "cuda/runtime.h"
#include "engine/base/memory.h"

namespace ferrule::cuda {

inline constexpr std::size_t max_arena_bytes = std::size_t{8} << 30;

class PinnedArena {
 public:
  /// The three flags are raised in this order.
  struct Room {
    std::span<std::byte> memory;
    Flag loaded;    ///< By the stream, once the inputs are in `memory`.
    Flag released;  ///< By the host, once the call has ended.
    Flag finished;  ///< By the stream, once the outputs are on the device.
    /// The `finished` of the stream's previous call, which the stream must wait for first. That
    /// takes no time, unless the handle of a destroyed stream has been given to a new one.
    Flag previous;
  };

  /// A share in the process's arena. When the last one ends, the arena is unpinned and unmapped,
  /// unless a stream has yet to pass a call. It then stays for the next user.
  static std::shared_ptr<PinnedArena> share();

  PinnedArena() = default;
  PinnedArena(const PinnedArena&) = delete;
  PinnedArena& operator=(const PinnedArena&) = delete;
  ~PinnedArena();

  /// Pins memory until it has that much.
  Result<void> reserve(Context context, std::size_t bytes);
  /// Pins more if it has to, and fails if it cannot.
  Result<Room> take(Queue queue, std::size_t bytes);
  /// All of the call's work has been enqueued, so later calls on its stream come behind it.
  void pass_on(const Room& room);

  /// How many of the bytes one copy can take. CUDA refuses one that spans two pinnings.
  [[nodiscard]] std::size_t contiguous_bytes(std::span<const std::byte> memory) const;
  [[nodiscard]] std::size_t pinned_bytes() const { return pinned_bytes_; }

 private:
  /// The words of one call at a time.
  struct Words {
    std::atomic<std::uint32_t> loaded;
    std::atomic<std::uint32_t> released;
    std::atomic<std::uint32_t> finished;
  };

  struct Hold {
    Queue queue;
    std::thread::id owner;  ///< Of a per-thread default stream.
    std::size_t start = 0;
    std::size_t end = 0;
    Words* words = nullptr;
    Flag finished;
    bool passed_on = false;
  };

  Result<void> grow(Context context, std::size_t bytes);
  Result<void> pin_words(Context context);
  void forget_finished();

  mutable std::mutex mutex_;
  std::byte* base_ = nullptr;  // Of `max_arena_bytes` of address space.
  std::atomic<std::size_t> pinned_bytes_{0};
  std::vector<Pin> pins_;  // In the order of their addresses, without gaps.
  Memory words_;
  Pin words_pin_;
  std::vector<Words*> free_words_;
  std::list<Hold> holds_;  // Those that have been passed on are in the order of that.
};

}  // namespace ferrule::cuda
