// What an `ncclComm_t` stands for: one rank's Ferrule communicator, and its calls in flight.
//
// As in NCCL, one thread at a time makes calls, while any thread may ask for the state or abort. No
// lock is held across a call to the driver, so those two never wait for a thread that is stuck
// there.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "nccl/device.h"
#include "nccl/failure.h"
#include "nccl/meeting.h"
#include "nccl/operators.h"

namespace ferrule::nccl {

/// A call that Ferrule has been given.
struct Flight {
  enum class Kind : std::uint8_t { collective, send, receive, split };

  std::shared_ptr<const void> lent;  ///< Host memory that must outlive the `Pending`.
  Pending pending;
  Kind kind;
};

class Comm {
 public:
  using Formation = std::function<Membership(const std::stop_token&)>;

  Comm(Device device, bool is_blocking) : device(device), is_blocking(is_blocking) {}
  ~Comm() { stop_.request_stop(); }

  /// Runs it on a thread of its own, so that one thread can start several ranks. Aborting the
  /// parent stops it, and a parent that does not block is in progress meanwhile.
  void form(Formation formation, const std::shared_ptr<Comm>& parent = nullptr);
  /// Waits a moment for that, and says whether it is over. Throws if the communicator has failed.
  [[nodiscard]] bool forms_soon();

  /// Throws unless it has formed. The roster outlasts a failure.
  [[nodiscard]] const Roster& roster() const;
  /// Throws unless it takes calls.
  [[nodiscard]] Communicator& communicator();
  /// Counts the times that this rank has named the occasion, which makes each of them unique.
  [[nodiscard]] std::string number(const std::string& occasion);

  void keep(std::list<Flight> flights);
  /// Waits until no more than that many calls of a kind are unfinished. Throws if a call has
  /// failed.
  void await_at_most(std::size_t most, Flight::Kind kind);
  /// Waits until the streams have passed all calls, and throws if one has failed.
  void flush();

  /// For `ncclCommGetAsyncError`.
  [[nodiscard]] ncclResult_t state();
  /// The first failure stays. The rank leaves its group, so that no other rank waits for it.
  void fail(const Failure& failure) noexcept;

  /// From now on it takes no calls.
  void finalize();
  /// Likewise, and it ends the calls in flight. Neither their failure nor an earlier one counts.
  void revoke();
  /// Leaves in good order, after the calls in flight.
  void close();
  void abort();
  /// The same, but with no call in flight it first tries to leave in good order, since the others
  /// may be in the middle of the last one. No other thread may be making a call.
  void abort_gently();
  /// Closes it if that needs no waiting for a stream, and otherwise lets the streams go.
  void leave_at_exit();

  const Device device;
  const bool is_blocking;
  Operators operators;

 private:
  enum class Phase : std::uint8_t { forming, open, finalized, revoked };

  void run(const Formation& formation, const std::stop_token& orphaned) noexcept;
  void reap();
  [[nodiscard]] bool is_idle();
  void await_oldest();
  void stop_and_drain();

  std::stop_source stop_;     // It ends the formation, and then the Ferrule communicator.
  std::stop_source aborted_;  // It ends the formation of children.
  std::map<std::string, std::uint64_t> occasions_;

  mutable std::mutex mutex_;
  std::condition_variable formed_;
  Phase phase_ = Phase::forming;
  int forming_children_ = 0;
  std::optional<Failure> failure_;
  std::optional<Membership> membership_;  // It is set once, before the phase is `open`.
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
  std::list<Flight> flights_;

  std::jthread former_;  // Last, so that it has ended before anything else is destroyed.
};

}  // namespace ferrule::nccl
