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
/// Half of it covers the collectives in flight on a LAN, and messages may have the other half.
constexpr std::size_t slot_bytes_per_reactor = 16 * mib;
constexpr std::size_t max_pinned_slot_bytes = 64 * mib;

}  // namespace

/// A step that runs out of memory fails the copier, as one that CUDA refuses does.
template <class Function>
void Copier::attempt(const Function& step) {
  try {
    step();
  } catch (const std::bad_alloc&) {
    fail(out_of_memory(ErrorCode::system));
  }
}

Result<const Streams*> Copier::prepare(Context context) {
  const std::lock_guard lock(preparing_);
  if (!thread_.joinable()) {
    if (const auto started = start(); !started) return started.error();
  }
  if (!block_.pin && !was_refused_) try_to_pin(context);
  Streams& streams = streams_[context];
  for (Stream& stream : streams) {
    if (stream) continue;
    auto made = make_stream(context);
    if (!made) return made.error();
    stream = std::move(*made);
  }
  return &streams;
}

Result<void> Copier::start() {
  if (!arena_) arena_ = PinnedArena::share();
  auto memory = Memory::allocate(huge_page_bytes + reactors_ * slot_bytes());
  if (!memory) return memory.error();
  block_.memory = std::move(*memory);
  auto thread = start_thread([this] { run(); });
  if (!thread) return thread.error();
  thread_ = std::move(*thread);
  return {};
}

/// Until it succeeds, copies go through pageable memory. They are slower, and give the same bytes.
void Copier::try_to_pin(Context context) {
  const auto tried = arena_->pin_if_safe(context, block_);
  was_refused_ = !tried;
  if (!tried) log_debug("copies with the device use pageable memory: {}", tried.error().message);
  if (block_.pin) pinned_bytes_ = block_.memory.size();
}

std::size_t Copier::slot_bytes() const {
  const std::size_t pages =
      max_pinned_slot_bytes / huge_page_bytes / std::max<std::size_t>(reactors_, 1);
  return std::clamp(pages * huge_page_bytes, huge_page_bytes, slot_bytes_per_reactor);
}

std::span<std::byte> Copier::slots(std::size_t reactor) const {
  if (pinned_bytes_ == 0) return {};
  return block_.memory.bytes().subspan(huge_page_bytes + reactor * slot_bytes(), slot_bytes());
}

void Copier::free_memory() {
  if (!arena_) return;
  pinned_bytes_ = 0;
  std::exchange(arena_, nullptr)->retire(std::move(block_));
}

void Copier::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  ordered_.notify_one();
  thread_.join();
  streams_.clear();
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
      orders_.pop();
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
  const Queue queue = queue_of(order.lease->streams_[static_cast<int>(order.copy.direction)]);
  Fifo<Order>* copies = nullptr;
  Result<Event> event = out_of_memory(ErrorCode::system);
  attempt([&] {
    copies = &copies_[queue.stream];
    copies->reserve(max_copies_in_flight);
    const auto enqueued = enqueue_copy(queue, order.copy);
    event = enqueued ? mark(queue) : enqueued.error();
    // A copy that has failed must not be under way any more.
    if (enqueued && !event) std::ignore = synchronize(queue);
  });
  if (!event) return end_copy(std::move(order), std::move(event.error()));
  order.event = std::move(*event);
  copies->push(std::move(order));
  ++copies_in_flight_;
}

bool Copier::end_copies() {
  const std::size_t before = copies_in_flight_;
  for (auto& [stream, copies] : copies_) {
    while (!copies.empty()) {
      const auto passed = has_passed(copies.front().event);
      if (passed && !*passed) break;
      --copies_in_flight_;
      end_copy(copies.pop(), passed ? Result<void>() : passed.error());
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
           const Result<bool> passed = has_passed(watch.lease->ready_);
           if (!passed) fail(passed.error());
           if (!failed_ && *passed) attempt(watch.done);
           return failed_ || *passed;
         }) > 0;
}

void Copier::fail(const Error& error) {
  if (!std::exchange(failed_, true)) on_failure_(error);
}

}  // namespace ferrule::cuda
