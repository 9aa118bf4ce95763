// One call's use of device memory: it begins behind the work on the caller's stream, and ends when
// the last copy has let go of the memory.
#pragma once

#include <array>
#include <atomic>
#include <stop_token>

#include "cuda/runtime.h"
#include "engine/base/clock.h"
#include "engine/loop/events.h"

namespace ferrule::cuda {

class Copier;

/// The copier's streams for one context, by direction.
using Streams = std::array<Stream, 2>;

class Lease : public std::enable_shared_from_this<Lease> {
 public:
  /// On the caller's thread, since the default streams belong to it.
  static Result<std::shared_ptr<Lease>> take(Copier& copier, Queue queue);
  /// For a forked child, which has neither the copier's thread nor CUDA.
  static void abandon(const std::shared_ptr<Lease>& lease) { lease->abandoned_ = lease; }
  /// Leaves the CUDA call to the copier, since a reactor may be the last owner.
  ~Lease();

  // From any thread. A task runs on the copier's, and only if all has gone well.

  /// Runs the task once the caller's stream has reached the call. No copy may start earlier.
  void when_ready(Task task);
  void copy(const Copy& copy, Task done = {});
  [[nodiscard]] bool quiet() const { return copies_.load(std::memory_order_acquire) == 0; }

  // These block, and so are not for a reactor.

  /// As `when_ready`.
  [[nodiscard]] Result<void> await_ready(TimePoint deadline, const std::stop_token& stop) const;
  /// Waits for the copies. Fails if any of them has failed.
  [[nodiscard]] Result<void> finish() const;

  [[nodiscard]] Copier& copier() const { return copier_; }

 private:
  friend Copier;

  Lease(Copier& copier, const Streams& streams, Event ready)
      : copier_(copier), streams_(streams), ready_(std::move(ready)) {}
  void end_copy(const Result<void>& outcome);

  Copier& copier_;
  const Streams& streams_;
  Event ready_;
  std::shared_ptr<Lease> abandoned_;
  std::atomic<std::uint32_t> copies_{0};
  std::atomic<bool> lost_a_copy_{false};
  Result<void> outcome_;  // The copier's while there are copies.
};

}  // namespace ferrule::cuda
