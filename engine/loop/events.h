// The ways to be called by a reactor. Each is made, used and destroyed inside its reactor, and
// is not called again once destroyed. Stopping, cancelling, scheduling and destroying allocate
// nothing, so that a reactor can be cleared after memory has run out.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "engine/base/clock.h"

namespace ferrule {

class Reactor;

using Task = std::function<void()>;

/// Something that `Reactor::retire` can destroy later, without allocating.
class Retirable {
 public:
  virtual ~Retirable() = default;

 private:
  friend Reactor;

  Retirable* next_retired_ = nullptr;
};

/// Stands for another process that may still be reading this one's memory. See `Reactor::pin_for`.
class Reader {
 public:
  virtual ~Reader() = default;
  /// Once it has said true, it is destroyed.
  virtual bool has_let_go() = 0;

 private:
  friend Reactor;

  std::unique_ptr<Reader> next_;
};

/// Calls back while a descriptor is ready, and now and then when it is not. An error or hang-up
/// counts as ready. It must be stopped or destroyed before the descriptor is closed.
class Watch final : public Retirable {
 public:
  using Callback = std::function<void(unsigned events)>;

  /// Starts out wanting POLLIN.
  Watch(Reactor& reactor, int descriptor, Callback callback);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() override { stop(); }

  /// `event` is POLLIN or POLLOUT.
  void want(unsigned event, bool wanted);
  void stop();

 private:
  friend Reactor;

  Reactor& reactor_;
  std::uint64_t id_;
  int descriptor_;
  Callback callback_;
  unsigned wanted_ = 0;
  unsigned told_backend_ = 0;
  bool changed_ = false;
};

class Timer {
 public:
  Timer(Reactor& reactor, Task task);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { cancel(); }

  /// Fires once, at `time` or at the time already set, whichever is earlier.
  void fire_by(TimePoint time);
  void cancel();
  [[nodiscard]] bool is_set() const { return due_ != never; }

 private:
  friend Reactor;

  Reactor& reactor_;
  Task task_;
  TimePoint due_ = never;
  std::multimap<TimePoint, Timer*>::iterator position_;
  std::multimap<TimePoint, Timer*>::node_type
      spare_;  // Its place in the queue, while it is not set.
};

/// Runs once after the current callback, however often it was scheduled during it.
class Deferred {
 public:
  Deferred(Reactor& reactor, Task task) : reactor_(reactor), task_(std::move(task)) {}
  Deferred(const Deferred&) = delete;
  Deferred& operator=(const Deferred&) = delete;
  ~Deferred();

  void schedule();

 private:
  friend Reactor;

  Reactor& reactor_;
  Task task_;
  bool scheduled_ = false;
  Deferred* next_ = nullptr;
};

/// Work that shows up in memory rather than on a descriptor.
class Poller {
 public:
  explicit Poller(Reactor& reactor);
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;

  /// Does some of the work, and says whether there was any.
  virtual bool poll() = 0;
  /// Arranges for a watch to fire on new work. False if there is work already.
  virtual bool prepare_to_sleep() = 0;

 protected:
  ~Poller();

 private:
  Reactor& owner_;
};

}  // namespace ferrule
