#pragma once

#include <ferrule/types.h>

#include <array>
#include <atomic>
#include <memory>
#include <span>

#include "collectives/executor/plan.h"
#include "collectives/protocol/resumption.h"
#include "cuda/flag.h"
#include "engine/base/slot_pool.h"

namespace ferrule {

namespace cuda {
class Lease;
}

/// Set in the key of a transfer between two peers, which is outside the order of collectives.
inline constexpr std::uint64_t transfer_bit = std::uint64_t{1} << 63;

/// The call that a job's buffers are borrowed from. Its caller gets them back once it has an
/// outcome and no executor of a past epoch holds it.
class Borrower {
 public:
  /// Only while it has no outcome.
  void hold() noexcept { holds_.fetch_add(1, std::memory_order_relaxed); }
  /// The borrower may be gone when this returns.
  void let_go() noexcept {
    if (holds_.fetch_sub(1, std::memory_order_acq_rel) == 1) on_returned();
  }
  /// Likewise only while it has no outcome.
  [[nodiscard]] bool is_held() const { return holds_.load(std::memory_order_acquire) > 1; }

  std::array<std::span<const std::byte>, 2> memory;  ///< All that a slice may be sent from.

 protected:
  ~Borrower() = default;
  virtual void on_returned() noexcept = 0;

 private:
  std::atomic<std::uint32_t> holds_{1};  // One stands for the missing outcome.
};

/// A plan with its buffers. They are borrowed until the job is released or its executor is gone.
struct Job {
  std::uint64_t key = 0;  ///< The number of the call, the same on every peer.
  std::uint64_t digest = 0;
  std::shared_ptr<const Plan> plan;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::byte* residual = nullptr;
  Op op = Op::sum;
  double scale = 1;
  /// If set, it replaces `scale`. It is one element, and is not read before the first wave begins.
  const std::byte* factor = nullptr;
  std::uint32_t peers = 1;
  std::optional<std::uint32_t> noise{};  ///< Seeds stochastic rounding.
  /// For its loads and for its stores. They differ only in a message to oneself.
  std::shared_ptr<cuda::Lease> load_lease{};
  std::shared_ptr<cuda::Lease> store_lease{};
  /// Streams raise these once the buffers of a stream-ordered call are filled. Likewise two.
  std::array<cuda::Flag, 2> gates{};
  Borrower* borrower = nullptr;            ///< It lives for as long as the job may be rolled back.
  const Resumption* resumption = nullptr;  ///< Likewise. It is read only in the roll-back.

  /// Whether its slices are copied between slots and a device.
  [[nodiscard]] bool is_staged() const { return load_lease || store_lease; }
  /// Any number of messages may be in flight, so they leave half of the pinned slots to
  /// collectives.
  [[nodiscard]] Slot take_slot(SlotPool& slots, std::size_t bytes) const {
    if (!is_staged()) return slots.take(bytes);
    return slots.take_pinned(bytes, (key & transfer_bit) != 0 ? 0.5 : 0);
  }
};

}  // namespace ferrule
