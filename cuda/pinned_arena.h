// The process's host memory for stream-ordered calls, and the flags of those calls.
//
// A call holds a range until its stream has raised the call's last flag. A later call on the same
// stream may have the same range at once, since the stream keeps the two apart. So the arena grows
// with the size of the calls and the number of streams, and not with the length of a queue.
//
// The driver may make a pin wait for all streams, and hold up every other thread meanwhile. So
// memory is pinned only while no stream waits for a call, and is not unpinned while it is in use.
// Until then, copies reach it through one of a few windows that were pinned at the start.
#pragma once

#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "cuda/runtime.h"
#include "engine/base/memory.h"

namespace ferrule::cuda {

/// Memory outside the arena, whose pinning has to keep to the same rule.
struct PinnedBlock {
  Memory memory;
  Pin pin;
};

class PinnedArena {
 public:
  /// The three flags are raised in this order.
  struct Room {
    std::span<std::byte> memory;
    std::span<std::byte> window;  ///< Empty if all of `memory` is pinned.
    Flag loaded;                  ///< By the stream, once the inputs are in `memory`.
    Flag released;                ///< By the host, once the call has ended.
    Flag finished;                ///< By the stream, once the outputs are on the device.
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

  /// Grows to that size, and pins it now or as soon as it may.
  Result<void> reserve(Context context, std::size_t bytes);
  /// Likewise grows if it has to.
  Result<Room> take(Queue queue, std::size_t bytes);
  /// The stream is about to be told to wait for the call.
  void begin_wait(const Room& room);
  /// All of the call's work has been enqueued, so later calls on its stream come behind it.
  void pass_on(const Room& room);

  /// Pins the block, unless a stream waits now. It fails only if CUDA refuses.
  Result<void> pin_if_safe(Context context, PinnedBlock& block);
  /// Frees the block now, or as soon as it may.
  void retire(PinnedBlock block) noexcept;

  /// How many of the first bytes one copy can reach directly. CUDA refuses one that spans two pins.
  [[nodiscard]] std::size_t direct_bytes(std::span<const std::byte> memory) const;
  [[nodiscard]] std::size_t pinned_bytes() const { return all_pinned_bytes_; }

 private:
  /// The words of one call at a time.
  struct Words {
    std::atomic<std::uint32_t> loaded;
    std::atomic<std::uint32_t> released;
    std::atomic<std::uint32_t> finished;
  };

  struct Hold {
    enum class Stage : std::uint8_t { loading, waiting, passed_on };

    Room room;
    Words* words = nullptr;
    Queue queue;
    std::thread::id caller;
    Stage stage = Stage::loading;

    [[nodiscard]] bool is_on(Queue other) const;
  };

  Result<void> pin_fixtures(Context context);
  Result<void> grow(std::size_t bytes);
  [[nodiscard]] bool is_safe() const;
  Result<void> catch_up(Context context);
  void forget_finished();
  [[nodiscard]] std::size_t find_place(Queue queue, std::size_t bytes) const;
  [[nodiscard]] std::span<std::byte> find_window(Queue queue) const;
  std::list<Hold>::iterator hold_of(const Room& room);

  mutable std::mutex mutex_;
  std::byte* base_ = nullptr;
  std::size_t mapped_bytes_ = 0;
  std::size_t pinned_bytes_ = 0;  // From `base_` on.
  bool was_refused_ = false;
  std::vector<Pin> pins_;  // In the order of their addresses, without gaps.
  PinnedBlock fixtures_;   // The windows, and then the words.
  std::list<PinnedBlock> retired_;
  std::atomic<std::size_t> all_pinned_bytes_{0};
  std::vector<Words*> free_words_;
  std::list<Hold> holds_;  // Those that have been passed on are in the order of that.
};

}  // namespace ferrule::cuda
