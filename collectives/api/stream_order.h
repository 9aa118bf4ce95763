// A communicator's stream-ordered calls, on the caller's side: moves their device buffers into a
// `cuda::Passage`, holds their streams, and waits for those.
#pragma once

#include <mutex>

#include "collectives/calls/collective_call.h"
#include "cuda/passage.h"

namespace ferrule::detail {

class StreamOrder {
 public:
  explicit StreamOrder(CommunicatorImpl& impl) : impl_(impl) {}

  Result<void> reserve(int device, std::size_t bytes);
  [[nodiscard]] std::size_t pinned_bytes() const;
  /// Gives back its share of the pinned memory. No call needs it any more, and no reactor runs.
  void free_memory();
  /// For a forked child, which has neither the pinned memory nor CUDA.
  void abandon();

  /// Enqueues the copies of the inputs, and leaves a valid call with only host memory.
  Result<void> stage(CollectiveCall& call, cuda::Queue queue);
  Result<void> stage(Transmission& message, cuda::Queue queue);
  /// For a staged call that the reactor has been given. It takes effect at the end of the batch.
  void hold_stream(const std::shared_ptr<Operation>& operation) noexcept;

  /// Waits until the call has ended and the stream has passed it, or until the deadline.
  bool await(const Operation& operation, TimePoint deadline);
  /// Likewise without a deadline. If the stream has not passed the call, the call has failed.
  void settle(Operation& operation) noexcept;

 private:
  struct Buffer;

  std::shared_ptr<cuda::PinnedArena> arena();
  Result<void> stage(Operation& operation, TimePoint deadline, cuda::Queue queue,
                     std::span<Buffer> buffers);
  [[nodiscard]] bool is_behind_stuck_call(const cuda::Passage& passage) const;
  void check_device(const cuda::Passage& passage) noexcept;

  CommunicatorImpl& impl_;
  mutable std::mutex mutex_;
  std::shared_ptr<cuda::PinnedArena> arena_;
  /// A failed call that its stream has not passed in time. The calls behind it need not wait again.
  std::shared_ptr<const cuda::Passage> stuck_;
};

/// Puts the rest of the calls of this thread's open batch on their streams.
void close_open_calls() noexcept;

/// Whether `Pending::ready` holds for a staged call. It makes no CUDA call.
bool has_passed_or_failed(const Operation& operation);

}  // namespace ferrule::detail
