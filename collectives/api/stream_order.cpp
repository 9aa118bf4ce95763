#include "collectives/api/stream_order.h"

#include "collectives/api/communicator_impl.h"

namespace ferrule::detail {
namespace {

/// How long the wait for a failed call gives its stream, which may be stuck for good.
constexpr Duration stream_patience = std::chrono::seconds(1);
constexpr std::size_t staged_alignment = 64;

/// A call whose inputs are on its stream, and whose wait and outputs are not yet.
struct OpenCall {
  // Another thread may wait for the call meanwhile, and so clear the operation's own references.
  std::shared_ptr<CommunicatorImpl> impl;
  std::shared_ptr<void> device_use;
  std::shared_ptr<cuda::Passage> passage;
  std::shared_ptr<const Operation> operation;

  void close() const noexcept {
    if (impl->inherited()) return;
    if (!passage->holds_stream()) impl->await(*operation, never);
    std::ignore = impl->guarded([&] {
      auto stored = passage->store();
      if (!stored) impl->drop_out({}, stored.error());
      return stored;
    });
  }
};

struct Batch {
  /// A thread may end inside a batch of the C API.
  ~Batch() { close_calls(); }

  std::size_t depth = 0;
  std::vector<OpenCall> calls;

  void close_calls() noexcept {
    // Closing one can run `JoinOptions::interrupt`, and so further calls of this thread.
    for (const OpenCall& call : std::exchange(calls, {})) call.close();
  }
};

thread_local Batch this_threads_batch;

}  // namespace

/// A buffer of a call, and what the call does with it.
struct StreamOrder::Buffer {
  Borrow borrow;
  bool is_read = false;
  bool is_written = false;
  std::size_t offset = 0;  ///< In the passage's memory.
};

std::shared_ptr<cuda::PinnedArena> StreamOrder::arena() {
  const std::lock_guard lock(mutex_);
  if (!arena_) arena_ = cuda::PinnedArena::share();
  return arena_;
}

Result<void> StreamOrder::reserve(int device, std::size_t bytes) {
  const auto context = cuda::primary_context(device);
  return context ? arena()->reserve(*context, bytes) : context.error();
}

std::size_t StreamOrder::pinned_bytes() const {
  const std::lock_guard lock(mutex_);
  return arena_ ? arena_->pinned_bytes() : 0;
}

void StreamOrder::free_memory() {
  std::shared_ptr<cuda::PinnedArena> share;  // It ends after the lock, since unpinning can block.
  const std::lock_guard lock(mutex_);
  stuck_.reset();
  share.swap(arena_);
}

void StreamOrder::abandon() { new (&arena_) std::shared_ptr<cuda::PinnedArena>(); }

/// If there are two or more buffers, the first two are the input and the output. In place, one of
/// those lies within the other, and does so on the host too.
Result<void> StreamOrder::stage(Operation& operation, TimePoint deadline, cuda::Queue queue,
                                std::span<Buffer> buffers) {
  const auto span_of = [&](std::size_t index) { return bytes_of(buffers[index].borrow); };
  const bool in_place = buffers.size() > 1 && overlap(span_of(0), span_of(1));
  const std::size_t inner = in_place && span_of(0).size() < span_of(1).size() ? 0 : 1;
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    if (!is_on_device(buffers[index].borrow) || (in_place && index == inner)) continue;
    buffers[index].offset = round_up(bytes, staged_alignment);
    bytes = buffers[index].offset + span_of(index).size();
  }
  if (in_place) {
    buffers[inner].offset =
        buffers[1 - inner].offset + (span_of(inner).data() - span_of(1 - inner).data());
  }

  // Once the reactor has the call, nothing may fail for lack of memory.
  auto& open_calls = this_threads_batch.calls;
  open_calls.reserve(std::bit_ceil(open_calls.size() + 1));
  std::vector<cuda::Copy> copies;
  copies.reserve(2 * buffers.size());

  auto passage = cuda::Passage::open(*arena(), queue, bytes);
  if (!passage) return passage.error();
  for (Buffer& buffer : buffers) {
    if (!is_on_device(buffer.borrow)) continue;
    const auto device = bytes_of(buffer.borrow);
    std::byte* const host = (*passage)->memory() + buffer.offset;
    if (buffer.is_read) {
      copies.push_back({cuda::Direction::to_host, host, device.data(), device.size()});
    }
    if (buffer.is_written) {
      copies.push_back(
          {cuda::Direction::to_device, const_cast<std::byte*>(device.data()), host, device.size()});
    }
    buffer.borrow.data = host;
    buffer.borrow.memory = MemoryKind::host;
  }
  if (auto loaded = (*passage)->load(std::move(copies)); !loaded) return loaded;
  operation.loaded = (*passage)->loaded();
  operation.released = (*passage)->released();
  operation.passage = std::move(*passage);
  operation.stream_deadline =
      std::max(deadline, Clock::now() + std::min(impl_.options().call_timeout, longest_wait));
  return {};
}

Result<void> StreamOrder::stage(CollectiveCall& call, cuda::Queue queue) {
  Request& request = call.request;
  const bool is_broadcast = request.collective == Collective::broadcast;
  const bool is_root = call.view->rank == request.root;
  // The copies are enqueued before the outcome is known. So an output that the call may leave as it
  // is makes the round trip: that of the first rank in an exclusive scan, and a broadcast's buffer
  // that a failure must restore.
  const bool may_keep_output = request.collective == Collective::exclusive_scan;
  BorrowMut& residual = request.options.quantize.residual;
  Buffer buffers[] = {{request.input, !is_broadcast || is_root || request.options.restore, false},
                      {as_borrow(request.output), may_keep_output && !request.in_place(),
                       !(is_broadcast && is_root && request.in_place())},
                      {as_borrow(residual), true, true},
                      {request.options.factor, true, false}};
  if (auto staged = stage(call, call.deadline, queue, buffers); !staged) return staged;
  const auto as_mutable = [](const Borrow& borrow) {
    return BorrowMut{const_cast<void*>(borrow.data), borrow.count, borrow.type, borrow.memory};
  };
  request.input = buffers[0].borrow;
  request.output = as_mutable(buffers[1].borrow);
  residual = as_mutable(buffers[2].borrow);
  request.options.factor = buffers[3].borrow;
  call.memory = {bytes_of(request.input), bytes_of(request.output)};
  return {};
}

Result<void> StreamOrder::stage(Transmission& message, cuda::Queue queue) {
  Buffer buffer{message.data, message.sending, !message.sending};
  if (auto staged = stage(message, message.deadline, queue, {&buffer, 1}); !staged) return staged;
  message.data = buffer.borrow;
  message.memory = {bytes_of(message.data)};
  return {};
}

void StreamOrder::hold_stream(const std::shared_ptr<Operation>& operation) noexcept {
  OpenCall call{impl_.shared_from_this(), operation->device_use, operation->passage, operation};
  if (this_threads_batch.depth == 0) return call.close();
  this_threads_batch.calls.push_back(std::move(call));
}

/// A device that has faulted raises no more flags, and only a CUDA call can tell.
void StreamOrder::check_device(const cuda::Passage& passage) noexcept {
  if (impl_.abort_token().stop_requested()) return;
  std::ignore = impl_.guarded([&] {
    auto healthy = cuda::check_health(passage.queue().context);
    if (!healthy) impl_.drop_out({}, healthy.error());
    return healthy;
  });
}

bool StreamOrder::await(const Operation& operation, TimePoint deadline) {
  if (impl_.inherited()) return true;
  auto& open_calls = this_threads_batch.calls;
  if (std::ranges::count(open_calls, operation.passage, &OpenCall::passage) > 0) {
    this_threads_batch.close_calls();
  }
  std::optional<TimePoint> ended;
  for (TimePoint next_check = Clock::now() + interrupt_interval;;) {
    const bool is_done = impl_.await(operation, std::min(deadline, next_check));
    if (has_passed_or_failed(operation)) return true;
    const TimePoint now = Clock::now();
    if (now >= deadline) return false;
    if (now >= next_check) {
      if (is_done) impl_.ask_interrupt();
      // A CUDA call can block for longer than a deadline allows.
      if (deadline == never) check_device(*operation.passage);
      next_check = now + interrupt_interval;
    }
    if (is_done && !ended) ended = now;
    if (is_done) std::this_thread::sleep_for(cuda::pause_after(now - *ended));
  }
}

bool StreamOrder::is_behind_stuck_call(const cuda::Passage& passage) const {
  const std::lock_guard lock(mutex_);
  return stuck_ && stuck_->queue() == passage.queue() && !stuck_->has_ended();
}

void StreamOrder::settle(Operation& operation) noexcept {
  await(operation, never);
  const auto passage = std::move(operation.passage);
  for (const TimePoint began = Clock::now();
       !passage->has_ended() && !is_behind_stuck_call(*passage);) {
    const Duration waited = Clock::now() - began;
    if (waited > stream_patience) {
      const std::lock_guard lock(mutex_);
      stuck_ = passage;
      break;
    }
    std::this_thread::sleep_for(cuda::pause_after(waited));
  }
  if (!operation.outcome || (passage->has_ended() && passage->outcome())) return;
  // The others have the result, so this peer cannot go on with them.
  impl_.abort("the stream did not pass a call in time; this peer has left the group");
  operation.outcome = impl_.guarded([&]() -> Result<void> {
    return make_error(ErrorCode::outcome_unknown, "the result has not reached the device: {}",
                      impl_.abort_cause());
  });
}

void close_open_calls() noexcept { this_threads_batch.close_calls(); }

bool has_passed_or_failed(const Operation& operation) {
  if (!operation.done.is_set()) return false;
  return !operation.outcome || operation.impl->inherited() || operation.passage->has_ended() ||
         operation.impl->abort_token().stop_requested() || Clock::now() > operation.stream_deadline;
}

}  // namespace ferrule::detail

namespace ferrule {

StreamBatch::StreamBatch() noexcept { ++detail::this_threads_batch.depth; }

StreamBatch::~StreamBatch() {
  if (--detail::this_threads_batch.depth == 0) detail::this_threads_batch.close_calls();
}

}  // namespace ferrule
