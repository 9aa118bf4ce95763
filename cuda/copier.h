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
#include "engine/base/counters.h"
#include "engine/base/fifo.h"
#include "engine/base/memory.h"

namespace ferrule::cuda {

/// Slots beyond this stay pageable, and their copies go through the driver's own buffers.
inline constexpr std::size_t max_pinned_bytes = 64 * mib;

/// How long to sleep before asking again about an event that has been awaited for that long.
Duration pause_after(Duration waited);

class Copier {
 public:
  /// `on_failure` runs once, on the copier's thread. From then on copies are still tried, so that
  /// inputs can be restored, but none is reported as done.
  explicit Copier(std::function<void(const Error&)> on_failure)
      : on_failure_(std::move(on_failure)) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() { stop(); }

  /// Finishes the copies, and unpins the memory.
  void stop();

  /// Drops the earlier `when_ready` tasks. Runs `done` when the earlier copies have ended, and
  /// starts nothing that comes later until then.
  void fence(Task done) { submit({Order::Kind::fence, nullptr, {}, std::move(done)}); }

  /// Memory for the `pooled` copies of the calling thread, once a lease has been taken.
  [[nodiscard]] std::span<std::byte> window() const { return window_.bytes(); }
  [[nodiscard]] std::uint64_t pinned_bytes() const { return pinned_bytes_.get(); }

 private:
  friend Lease;

  struct Order {
    enum class Kind : std::uint8_t { copy, watch, fence, retire } kind = Kind::copy;
    std::shared_ptr<Lease> lease{};
    Copy copy{};
    Task done{};
    Event event{};
    int device = 0;  ///< Of the event to retire.
  };

  /// One direction of one device. Its copies end in order.
  struct CopyQueue {
    Stream stream;
    Fifo<Order> copies;
  };

  Result<void> ensure_running();
  void submit(Order order);

  template <class Function>
  void attempt(const Function& step);
  void run();
  bool take_orders();
  void begin_copy(Order order);
  Result<Event> start_on(CopyQueue& queue, const Copy& copy);
  bool end_copies();
  void end_copy(Order order, const Result<void>& outcome);
  bool end_watches();
  void fail(const Error& error);

  std::function<void(const Error&)> on_failure_;
  Memory window_;
  Counter pinned_bytes_;
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable ordered_;
  Fifo<Order> inbox_;
  bool stopping_ = false;

  // The thread's own.
  Fifo<Order> orders_;
  std::vector<Order> watches_;
  std::map<std::pair<int, Direction>, CopyQueue> queues_;
  std::size_t copies_in_flight_ = 0;
  std::map<const std::byte*, Pin> pins_;
  bool failed_ = false;
};

}  // namespace ferrule::cuda
