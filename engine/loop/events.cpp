#include "engine/loop/events.h"

#include <algorithm>

#include "engine/loop/reactor.h"

namespace ferrule {

Watch::Watch(Reactor& reactor, int descriptor, Callback callback)
    : reactor_(reactor),
      id_(reactor.next_watch_++),
      descriptor_(descriptor),
      callback_(std::move(callback)) {
  // The pointer goes in last, since no destructor would take it out after an exception.
  want(POLLIN, true);
  reactor_.watches_.emplace(id_, this);
}

void Watch::want(unsigned event, bool wanted) {
  wanted_ = wanted ? wanted_ | event : wanted_ & ~event;
  if (wanted_ == told_backend_ || changed_) return;
  reactor_.changed_watches_.push_back(id_);
  changed_ = true;
}

void Watch::stop() {
  if (reactor_.watches_.erase(id_) > 0) reactor_.backend_->forget(id_);
}

Timer::Timer(Reactor& reactor, Task task)
    : reactor_(reactor),
      task_(std::move(task)),
      spare_(reactor.timers_.extract(reactor.timers_.emplace(never, this))) {}

void Timer::fire_by(TimePoint time) {
  if (time >= due_) return;
  cancel();
  due_ = time;
  spare_.key() = time;
  position_ = reactor_.timers_.insert(std::exchange(spare_, {}));
}

void Timer::cancel() {
  if (std::exchange(due_, never) != never) spare_ = reactor_.timers_.extract(position_);
}

Deferred::~Deferred() {
  if (!scheduled_) return;
  Deferred** link = &reactor_.first_deferred_;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
  if (next_ == nullptr) reactor_.deferred_end_ = link;
}

void Deferred::schedule() {
  if (std::exchange(scheduled_, true)) return;
  next_ = nullptr;
  *std::exchange(reactor_.deferred_end_, &next_) = this;
}

Poller::Poller(Reactor& reactor) : owner_(reactor) { owner_.pollers_.push_back(this); }

Poller::~Poller() { std::erase(owner_.pollers_, this); }

}  // namespace ferrule
