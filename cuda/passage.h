// The way of a stream-ordered call's device buffers through host memory.
//
// The caller's thread puts all of it on the stream: copy the inputs, raise `loaded`, wait for
// `released`, copy the outputs, raise `finished`. In between, an ordinary call runs on the host
// memory. That call makes no CUDA call, so it goes on whatever holds the driver's locks.
//
// If the arena has no room, as when nothing can be pinned, the caller's thread waits in the
// stream's place.
#pragma once

#include "cuda/pinned_arena.h"

namespace ferrule::cuda {

class Passage {
 public:
  /// The arena outlives it.
  static Result<std::shared_ptr<Passage>> open(PinnedArena& arena, Queue queue, std::size_t bytes);

  [[nodiscard]] std::byte* memory() const { return room_.memory.data(); }
  [[nodiscard]] Flag loaded() const { return room_.loaded; }
  [[nodiscard]] Flag released() const { return room_.released; }
  [[nodiscard]] Queue queue() const { return queue_; }
  /// If not, `store` must not come before the call has ended.
  [[nodiscard]] bool holds_stream() const { return arena_ != nullptr; }

  /// Enqueues the copies to the host, and keeps those to the device for `store`.
  Result<void> load(std::vector<Copy> copies);
  /// Enqueues the rest. From here on the stream is held until `released` is raised.
  Result<void> store();

  // From any thread, and without a CUDA call.

  /// Whether the outputs are on the device, or `store` has failed.
  [[nodiscard]] bool has_ended() const;
  /// That of `store`, once it has ended.
  [[nodiscard]] const Result<void>& outcome() const { return outcome_; }

 private:
  explicit Passage(Queue queue) : queue_(queue) {}
  /// Returns how many of the first bytes it has taken.
  Result<std::size_t> enqueue_part(Copy copy) const;
  Result<void> enqueue_copies(Direction direction) const;
  /// Ends the work that has been enqueued with a flag, or else waits for it.
  Result<void> conclude(Flag flag) const;
  Result<void> leave_room();

  Queue queue_;
  PinnedArena* arena_ = nullptr;
  PinnedArena::Room room_;
  Memory pageable_;
  std::vector<Copy> copies_;
  Result<void> outcome_;
  std::atomic<bool> stored_{false};
};

}  // namespace ferrule::cuda
