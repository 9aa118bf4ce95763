// An event loop on a thread of its own.
//
// Everything that belongs to a reactor runs under its one lock, and so needs no other. The thread
// gives the lock up while it sleeps, and a caller with a short operation may then come in as a
// guest and turn the loop itself, which saves two thread wake-ups. Guests use plain system calls
// and never the back end, so io_uring has no claim on an application's thread. While guests keep
// coming the thread stays parked; it takes over when they have been away for one lease.
#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>
#include <poll.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/backend.h"
#include "engine/clock.h"
#include "engine/counters.h"
#include "engine/events.h"
#include "engine/latch.h"
#include "engine/socket.h"
#include "engine/thread.h"

namespace ferrule {

struct ReactorOptions {
  Engine engine = Engine::automatic;
  int core = -1;  ///< Pins the thread, unless negative.
};

class Reactor {
 public:
  static Result<std::unique_ptr<Reactor>> start(const ReactorOptions& options);
  /// Whatever uses the reactor must have been destroyed, inside it, by now.
  ~Reactor();

  // From any thread outside the reactor. Tasks run in the order in which they were given.

  /// Also from inside, to continue after other work has had its turn.
  void post(Task task);
  /// Posts, and waits until the task has run.
  void call(const Task& task);
  /// Runs the task as a guest if the reactor is free, and posts it otherwise.
  template <class Function>
  void visit(Function&& task) {
    if (!enter()) return post(std::forward<Function>(task));
    task();
    leave();
  }
  /// Turns the loop as a guest until `done`, or until nothing has happened for a while.
  void drive(const Latch& done);

  [[nodiscard]] Engine engine() const { return engine_; }
  [[nodiscard]] Counters& counters() { return counters_; }

  // From inside.

  /// Null for a guest, and with epoll.
  [[nodiscard]] Offload* offload() const { return as_guest_ ? nullptr : backend_->offload(); }
  /// Destroys the object once the callbacks that are running have returned.
  void retire(std::shared_ptr<void> object) { retired_.push_back(std::move(object)); }

 private:
  friend Watch;
  friend Timer;
  friend Deferred;
  friend Poller;

  Reactor() = default;
  Result<void> open(const ReactorOptions& options);
  void run();
  void sleep_in_backend(std::unique_lock<std::mutex>& lock);
  void park(std::unique_lock<std::mutex>& lock);
  bool enter();
  void leave();
  void take_over();
  bool turn_as_guest();
  bool run_pollers();
  void dispatch();
  void run_inbox();
  void run_timers();
  void settle();
  void wake();

  std::thread thread_;
  Engine engine_ = Engine::automatic;
  Counters counters_;
  Descriptor wake_event_;

  std::mutex inbox_mutex_;
  std::condition_variable unparked_;
  std::vector<Task> inbox_;
  std::atomic<bool> inbox_filled_{false};
  std::atomic<bool> wake_sent_{false};
  std::atomic<TimePoint> lease_end_{TimePoint()};
  std::atomic<bool> guest_turned_{false};

  std::mutex mutex_;  // Guards all that follows.
  std::unique_ptr<Backend> backend_;
  bool stopping_ = false;
  bool as_guest_ = false;
  bool in_backend_ = false;
  TimePoint spin_until_;
  TimePoint sockets_due_;
  std::uint64_t next_watch_ = 1;
  std::map<std::uint64_t, Watch*> watches_;
  std::vector<std::uint64_t> changed_watches_;
  std::multimap<TimePoint, Timer*> timers_;
  std::vector<Deferred*> deferred_;
  std::vector<Poller*> pollers_;
  std::vector<std::shared_ptr<void>> retired_;
  std::vector<Task> running_;
  std::vector<Readiness> ready_;
  std::vector<pollfd> polled_;
};

}  // namespace ferrule
