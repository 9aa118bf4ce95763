// An event loop on a thread of its own.
//
// Everything that belongs to a reactor runs under its one lock, and so needs no other. The thread
// gives the lock up while it sleeps, and a caller with a short operation may then come in as a
// guest and turn the loop itself, which saves two thread wake-ups. Guests use plain system calls
// and never the back end, so io_uring has no claim on an application's thread. While guests keep
// coming the thread stays parked; it takes over when they have been away for `guest_grace`.
//
// No exception leaves a reactor. One that a task or a callback throws, as when memory runs out,
// goes to the failure handler, and the loop goes on.
#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>
#include <poll.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "engine/base/clock.h"
#include "engine/base/counters.h"
#include "engine/base/descriptor.h"
#include "engine/base/latch.h"
#include "engine/base/page_pipe.h"
#include "engine/base/thread.h"
#include "engine/loop/backend.h"
#include "engine/loop/events.h"

namespace ferrule {

struct ReactorOptions {
  Engine engine = Engine::automatic;
  int core = -1;  ///< Pins the thread, unless negative.
};

class Reactor {
 public:
  static Result<std::unique_ptr<Reactor>> start(const ReactorOptions& options);
  /// Whatever uses the reactor must have been destroyed, inside it, by now.
  ~Reactor() { stop(); }

  /// A task whose place in the inbox is made beforehand, so that it can be given without memory.
  class Errand {
   public:
    explicit Errand(Task task) : task_(std::move(task)) {}

   private:
    friend Reactor;

    Task task_;
    Errand* next_ = nullptr;
    bool ran_ = false;
    bool threw_ = false;
  };

  // From any thread outside the reactor. A task runs after those that were posted before it.

  /// Also from inside, to continue after other work has had its turn.
  void post(Task task);
  /// At most once for each errand, which must live until it has run.
  void post(Errand& errand) noexcept;
  /// Posts, and waits until the task has run. False if it threw.
  template <class Function>
  bool call(const Function& task) noexcept {
    Errand errand(std::cref(task));
    post(errand);
    return await(errand);
  }
  /// Runs the task as a guest if the reactor is free, and posts it otherwise.
  template <class Function>
  void visit(Function&& task, TimePoint now = Clock::now()) {
    if (!enter(now)) return post(std::forward<Function>(task));
    attempt(task);
    leave();
  }
  /// Turns the loop as a guest until `done` or `deadline`, or until nothing has happened for a
  /// while. It ends after 20 ms in any case, since the traffic of other calls can keep a guest busy
  /// for any time, and by then a wake-up is cheap.
  void drive(const Latch& done, TimePoint deadline);
  /// Ends the thread and closes its descriptors. No watch or timer may be left. A task that is
  /// given later runs on the thread that gives it.
  void stop();

  [[nodiscard]] Engine engine() const { return engine_; }
  [[nodiscard]] Counters& counters() { return counters_; }

  // From inside.

  /// Null for a guest, and with epoll.
  [[nodiscard]] Offload* offload() const {
    return as_guest_ || !backend_ ? nullptr : backend_->offload();
  }
  /// For a guest, the time of its turn, since a small call would spend much of its own on the
  /// clock.
  [[nodiscard]] TimePoint now() const { return as_guest_ ? guest_time_ : Clock::now(); }
  /// The thread polls for that long before it next goes to sleep.
  void stay_awake_for(Duration time) {
    if (!as_guest_) spin_until_ = std::max(spin_until_, Clock::now() + time);
  }
  [[nodiscard]] PagePipe& page_pipe() { return page_pipe_; }
  /// Whether a closed stream has left that memory, or any, to be read by the kernel or a peer.
  [[nodiscard]] bool pins(std::span<const std::byte> memory);
  [[nodiscard]] bool has_orphans();
  /// All memory counts as pinned until that reader has let go. It allocates nothing.
  void pin_for(std::unique_ptr<Reader> reader) {
    reader->next_ = std::move(readers_);
    readers_ = std::move(reader);
  }
  /// Destroys the object once the callbacks that are running have returned.
  void retire(std::unique_ptr<Retirable> object) {
    object->next_retired_ = retired_;
    retired_ = object.release();
  }
  /// The handler gets the exception's cause in words. The state that the task was changing may be
  /// half changed. It must not throw.
  void on_failure(std::function<void(const char* cause)> handler) {
    on_failure_ = std::move(handler);
  }

 private:
  friend Watch;
  friend Timer;
  friend Deferred;
  friend Poller;

  Reactor() = default;
  Result<void> open(const ReactorOptions& options);
  /// False if the task threw.
  template <class Function>
  bool attempt(Function&& task) noexcept {
    try {
      task();
      return true;
    } catch (const std::exception& exception) {
      fail(exception);
      return false;
    }
  }
  void fail(const std::exception& exception) noexcept;
  void run();
  bool close_inbox();
  void ring_inbox();
  void run_errand(Errand& errand);
  bool await(const Errand& errand) noexcept;
  void sleep_in_backend(std::unique_lock<std::mutex>& lock);
  void park(std::unique_lock<std::mutex>& lock);
  bool enter(TimePoint now);
  void leave();
  void take_over();
  bool turn_as_guest();
  void try_usual_watch();
  bool has_readers();
  bool run_pollers();
  void dispatch();
  void run_inbox();
  void run_timers();
  void settle() noexcept;
  void wake();

  std::thread thread_;
  Engine engine_ = Engine::automatic;
  Counters counters_;
  Descriptor wake_event_;

  std::mutex inbox_mutex_;
  std::condition_variable unparked_;
  std::condition_variable errand_ran_;
  std::vector<Task> inbox_;
  Errand* first_errand_ = nullptr;
  std::atomic<bool> stopping_{false};
  bool stopped_ = false;
  std::atomic<bool> inbox_filled_{false};
  std::atomic<bool> wake_sent_{false};
  std::atomic<TimePoint> parked_until_{TimePoint()};
  std::atomic<bool> guest_turned_{false};

  std::mutex mutex_;  // Guards all that follows.
  std::unique_ptr<Backend> backend_;
  std::function<void(const char*)> on_failure_;
  bool as_guest_ = false;
  bool in_backend_ = false;
  TimePoint guest_time_;
  TimePoint spin_until_;
  TimePoint sockets_due_;
  /// The last two that a guest found ready.
  std::array<std::uint64_t, 2> recent_watches_{};
  std::uint64_t next_watch_ = 1;
  std::map<std::uint64_t, Watch*> watches_;
  std::vector<std::uint64_t> changed_watches_;
  std::multimap<TimePoint, Timer*> timers_;
  Deferred* first_deferred_ = nullptr;
  Deferred** deferred_end_ = &first_deferred_;
  std::vector<Poller*> pollers_;
  Retirable* retired_ = nullptr;
  std::unique_ptr<Reader> readers_;
  PagePipe page_pipe_;
  std::vector<Task> running_;
  std::vector<Readiness> ready_;
  std::vector<pollfd> polled_;
};

}  // namespace ferrule
