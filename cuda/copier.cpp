#include "cuda/copier.h"

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule::cuda {
namespace {

using namespace std::chrono_literals;

/// Enough to keep the copy engines busy, and far from the depth at which a launch blocks.
constexpr std::size_t max_copies_in_flight = 64;
/// The copy of a slice takes less than this, and the shortest sleep takes more.
constexpr Duration spin_time = 50us;

}  // namespace

Duration pause_after(Duration waited) { return std::min<Duration>(waited / 8, 250us); }

/// A step that runs out of memory fails the copier, as one that CUDA refuses does.
template <class Function>
void Copier::attempt(const Function& step) {
  try {
    step();
  } catch (const std::bad_alloc&) {
    fail(out_of_memory(ErrorCode::system));
  }
}

Result<void> Copier::ensure_running() {
  if (thread_.joinable()) return {};
  auto window = Memory::allocate(huge_page_bytes);
  if (!window) return window.error();
  window_ = std::move(*window);
  auto thread = start_thread([this] { run(); });
  if (!thread) return thread.error();
  thread_ = std::move(*thread);
  return {};
}

void Copier::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  ordered_.notify_one();
  thread_.join();
  window_ = Memory();
  pinned_bytes_ -= pinned_bytes();
}

void Copier::submit(Order order) {
  {
    const std::lock_guard lock(mutex_);
    inbox_.push(std::move(order));
  }
  ordered_.notify_one();
}

void Copier::run() {
  for (TimePoint last_progress = Clock::now();;) {
    const Duration waited = Clock::now() - last_progress;
    {
      std::unique_lock lock(mutex_);
      const bool copying = !orders_.empty() || copies_in_flight_ > 0;
      if (!copying && stopping_ && inbox_.empty()) break;
      if (!copying && watches_.empty()) {
        ordered_.wait(lock, [&] { return stopping_ || !inbox_.empty(); });
      } else if (waited > spin_time && (inbox_.empty() || !orders_.empty())) {
        ordered_.wait_for(lock, pause_after(waited));
      }
      if (orders_.empty()) std::swap(orders_, inbox_);
    }
    const bool began = take_orders();
    const bool ended = end_copies();
    if (end_watches() || began || ended) {
      last_progress = Clock::now();
    } else {
      std::this_thread::yield();
    }
  }
  watches_.clear();
  queues_.clear();
  pins_.clear();
}

bool Copier::take_orders() {
  const std::size_t before = orders_.size();
  while (!orders_.empty() && copies_in_flight_ < max_copies_in_flight) {
    const Order::Kind kind = orders_.front().kind;
    if (kind == Order::Kind::copy) {
      begin_copy(orders_.pop());
    } else if (kind == Order::Kind::watch) {
      attempt([this] { watches_.push_back(orders_.pop()); });
    } else if (kind == Order::Kind::retire) {
      const Order order = orders_.pop();
      std::ignore = enter(order.device);
    } else if (copies_in_flight_ == 0) {
      watches_.clear();
      attempt(orders_.pop().done);
    } else {
      break;
    }
  }
  return orders_.size() < before;
}

void Copier::begin_copy(Order order) {
  const int device = order.lease->device_;
  CopyQueue* queue = nullptr;
  Result<Event> event = out_of_memory(ErrorCode::system);
  attempt([&] {
    if (auto entered = enter(device); !entered) return void(event = std::move(entered.error()));
    queue = &queues_[{device, order.copy.direction}];
    queue->copies.reserve(max_copies_in_flight);
    event = start_on(*queue, order.copy);
  });
  if (!event) return end_copy(std::move(order), std::move(event.error()));
  order.event = std::move(*event);
  queue->copies.push(std::move(order));
  ++copies_in_flight_;
}

Result<Event> Copier::start_on(CopyQueue& queue, const Copy& copy) {
  if (!queue.stream) {
    auto stream = make_stream();
    if (!stream) return stream.error();
    queue.stream = std::move(*stream);
  }
  const std::byte* host = copy.direction == Direction::to_host ? copy.target : copy.source;
  const std::byte* page = host - reinterpret_cast<std::uintptr_t>(host) % huge_page_bytes;
  if (copy.pooled && pinned_bytes() < max_pinned_bytes && !pins_.contains(page)) {
    auto pinned = pin({const_cast<std::byte*>(page), huge_page_bytes});
    if (!pinned) return pinned.error();
    pins_.emplace(page, std::move(*pinned));
    pinned_bytes_ += huge_page_bytes;
  }
  return start(copy, queue.stream);
}

bool Copier::end_copies() {
  const std::size_t before = copies_in_flight_;
  for (auto& [key, queue] : queues_) {
    while (!queue.copies.empty()) {
      const auto passed = has_passed(queue.copies.front().event);
      if (passed && !*passed) break;
      --copies_in_flight_;
      end_copy(queue.copies.pop(), passed ? Result<void>() : passed.error());
    }
  }
  return copies_in_flight_ < before;
}

void Copier::end_copy(Order order, const Result<void>& outcome) {
  if (!outcome) fail(outcome.error());
  // First, so that the call that this copy completes does not find it still under way.
  order.lease->end_copy(outcome);
  if (!failed_ && order.done) attempt(order.done);
}

bool Copier::end_watches() {
  return std::erase_if(watches_, [&](const Order& watch) {
           const Result<void> entered = enter(watch.lease->device_);
           const Result<bool> passed = entered ? has_passed(watch.lease->ready_) : entered.error();
           if (!passed) fail(passed.error());
           if (!failed_ && *passed) attempt(watch.done);
           return failed_ || *passed;
         }) > 0;
}

void Copier::fail(const Error& error) {
  if (!std::exchange(failed_, true)) on_failure_(error);
}

}  // namespace ferrule::cuda
