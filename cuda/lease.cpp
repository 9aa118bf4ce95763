#include "cuda/lease.h"

#include "cuda/copier.h"
#include "engine/base/diagnostics.h"

namespace ferrule::cuda {

Result<std::shared_ptr<Lease>> Lease::take(Copier& copier, Queue queue) {
  if (const auto usable = check_not_captured(queue); !usable) return usable.error();
  auto ready = mark(queue);
  if (!ready) return ready.error();
  const auto streams = copier.prepare(queue.context);
  if (!streams) return streams.error();
  return std::shared_ptr<Lease>(new Lease(copier, **streams, std::move(*ready)));
}

Lease::~Lease() {
  try {
    copier_.submit({.kind = Copier::Order::Kind::retire, .event = std::move(ready_)});
  } catch (const std::bad_alloc&) {
    // The event has been destroyed here instead.
  }
}

void Lease::when_ready(Task task) {
  copier_.submit({Copier::Order::Kind::watch, shared_from_this(), {}, std::move(task)});
}

void Lease::copy(const Copy& copy, Task done) {
  copies_.fetch_add(1, std::memory_order_relaxed);
  try {
    copier_.submit({Copier::Order::Kind::copy, shared_from_this(), copy, std::move(done)});
  } catch (const std::bad_alloc&) {
    lost_a_copy_ = true;
    if (copies_.fetch_sub(1, std::memory_order_release) == 1) copies_.notify_all();
    throw;
  }
}

void Lease::end_copy(const Result<void>& outcome) {
  if (outcome_ && !outcome) outcome_ = outcome;
  if (copies_.fetch_sub(1, std::memory_order_release) == 1) copies_.notify_all();
}

Result<void> Lease::await_ready(TimePoint deadline, const std::stop_token& stop) const {
  for (const TimePoint began = Clock::now(); !stop.stop_requested();) {
    const auto passed = has_passed(ready_);
    if (!passed) return passed.error();
    if (*passed) return {};
    const TimePoint now = Clock::now();
    if (now >= deadline) return Error{ErrorCode::timeout, "the stream's work did not end in time"};
    std::this_thread::sleep_for(pause_after(now - began));
  }
  return Error{ErrorCode::outcome_unknown, "this peer aborted"};
}

Result<void> Lease::finish() const {
  while (const std::uint32_t left = copies_.load(std::memory_order_acquire)) {
    copies_.wait(left, std::memory_order_acquire);
  }
  return lost_a_copy_ ? out_of_memory(ErrorCode::system) : outcome_;
}

}  // namespace ferrule::cuda
