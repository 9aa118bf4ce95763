// The thread that moves a communicator's slices between the devices and the host.
//
// Any CUDA call may stall on a lock of the driver, so no reactor makes one. And nothing here waits
// inside CUDA, where it could not be cancelled: the thread polls events while there are any. Its
// streams never wait for the caller's, so a slow kernel holds up no other call's copies.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "cuda/lease.h"
#include "cuda/pinned_arena.h"
#include "engine/base/fifo.h"
#include "engine/base/memory.h"

namespace ferrule::cuda {

class Copier {
 public:
  /// `on_failure` runs once, on the copier's thread. From then on copies are still tried, so that
  /// inputs can be restored, but none is reported as done. It pins slots for so many `reactors`.
  Copier(std::size_t reactors, std::function<void(const Error&)> on_failure)
      : on_failure_(std::move(on_failure)), reactors_(reactors) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() {
    stop();
    free_memory();
  }

  /// Finishes the copies.
  void stop();
  /// After `stop`, once no slot is in use.
  void free_memory();

  /// Drops the earlier `when_ready` tasks. Runs `done` when the earlier copies have ended, and
  /// starts nothing that comes later until then.
  void fence(Task done) { submit({Order::Kind::fence, nullptr, {}, std::move(done)}); }

  // These two are there once a lease has been taken.

  /// Memory for the copies of the calling thread, which is pinned if it could be.
  [[nodiscard]] std::span<std::byte> window() const {
    return block_.memory.bytes().first(huge_page_bytes);
  }
  /// Pinned memory for that reactor. It is empty for as long as it could not be pinned.
  [[nodiscard]] std::span<std::byte> slots(std::size_t reactor) const;

  [[nodiscard]] std::uint64_t pinned_bytes() const { return pinned_bytes_; }

 private:
  friend Lease;

  struct Order {
    enum class Kind : std::uint8_t { copy, watch, fence, retire } kind = Kind::copy;
    std::shared_ptr<Lease> lease{};
    Copy copy{};
    Task done{};
    Event event{};
  };

  /// On the caller's thread, so that no call in flight has to wait for a pin or a new stream.
  Result<const Streams*> prepare(Context context);
  Result<void> start();
  void try_to_pin(Context context);
  [[nodiscard]] std::size_t slot_bytes() const;
  void submit(Order order);

  template <class Function>
  void attempt(const Function& step);
  void run();
  bool take_orders();
  void begin_copy(Order order);
  bool end_copies();
  void end_copy(Order order, const Result<void>& outcome);
  bool end_watches();
  void fail(const Error& error);

  std::function<void(const Error&)> on_failure_;
  const std::size_t reactors_;
  std::atomic<std::size_t> pinned_bytes_{0};

  std::mutex preparing_;
  std::shared_ptr<PinnedArena> arena_;  // It knows when pinning is safe.
  PinnedBlock block_;                   // The window, and then each reactor's slots.
  bool was_refused_ = false;
  std::map<Context, Streams> streams_;
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable ordered_;
  Fifo<Order> inbox_;
  bool stopping_ = false;

  // The thread's own.
  Fifo<Order> orders_;
  std::vector<Order> watches_;
  std::map<CudaStream, Fifo<Order>> copies_;  // Those of one stream end in order.
  std::size_t copies_in_flight_ = 0;
  bool failed_ = false;
};

}  // namespace ferrule::cuda
