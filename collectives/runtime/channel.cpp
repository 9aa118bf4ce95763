#include "collectives/runtime/channel.h"

#include <algorithm>

#include "cuda/copier.h"
#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

/// Longer than two peers of this machine take over a wave in turn, with their undo copies.
constexpr Duration wave_time = std::chrono::milliseconds(1);

/// Within a machine, the fastest round trip takes a small part of this, unless something shapes it.
bool is_delayed(const LinkSample& link) {
  return link.least_round_trip > std::chrono::microseconds(100);
}

/// Runs the step, and says whether it had the memory that it needed.
template <class Step>
bool had_memory_for(const Step& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace

Channel::Channel(Reactor& reactor, std::uint32_t index, const ChannelOptions& options,
                 Callbacks callbacks)
    : reactor_(reactor),
      index_(index),
      callbacks_(std::move(callbacks)),
      memory_(reactor, options.trim_interval, [this] { return executor_ && executor_->busy(); }),
      device_copies_(
          reactor, {[this](std::uint64_t token) { on_device_news(&Executor::on_copied, token); },
                    [this](std::uint64_t key) { on_device_news(&Executor::on_stream_ready, key); },
                    [this] { executors_.on_fence(); }}),
      gates_(reactor,
             [this](std::uint64_t key) { on_device_news(&Executor::on_stream_ready, key); }),
      pump_(reactor, [this] { pump(); }),
      resume_(reactor, [this] { pump(); }),
      tell_fault_(reactor,
                  [this] {
                    if (const auto fault = std::exchange(fault_, {}))
                      callbacks_.on_fault(epoch_->id, *fault);
                  }),
      executors_(reactor),
      links_(reactor, memory_.slots, index, options.zero_copy, options.secret, *this,
             callbacks_.send_knock),
      sampler_(reactor, index, links_.by_rank(),
               {[this] { return executor_->busy(); },
                [this](const std::vector<LinkSample>& samples) {
                  callbacks_.on_samples(epoch_->id, samples);
                  if (std::any_of(samples.begin(), samples.end(), is_delayed)) {
                    executor_->reach_further();
                  }
                  deepen();
                }}) {}

void Channel::begin_epoch(EpochPtr epoch, int rank, std::uint32_t channels) {
  epoch_ = std::move(epoch);
  rank_ = rank;
  has_own_core_ = epoch_->members.size() * channels <= std::thread::hardware_concurrency();
  executor_ = &executors_.begin_epoch(static_cast<ExecutorIo&>(*this), memory_.slots,
                                      memory_.undo_pages, Executor::Share{index_, channels},
                                      Budget::of(epoch_->max_in_flight_bytes(), channels),
                                      reach_of(*epoch_));
  sampler_.begin_epoch(epoch_);
  links_.begin_epoch(epoch_, rank, channels);
  deepen();
}

/// The steps must keep this order. Each runs even if an earlier one ran out of memory, since the
/// callers must get their buffers back in any case.
bool Channel::end_epoch(std::uint64_t first_failed, const Epoch* next) noexcept {
  // 1. Read the links for the last time, while they and the executor are still there.
  bool noted = had_memory_for([this] { sampler_.end_epoch(); });

  // 2. Suspend or close them. No slice may arrive in a buffer after its input has been put back.
  const bool goes_on = next != nullptr && executor_ != nullptr;
  if (goes_on) noted = had_memory_for([&] { links_.end_epoch(*next); }) && noted;
  if (!goes_on || !noted) links_.close_all();
  resume_.cancel();
  gates_.clear();
  fault_.reset();
  if (executor_ == nullptr) return noted;

  // 3. Hold the calls that failed, and order the copies that restore their device memory.
  const bool rolled_back = std::exchange(executor_, nullptr)->roll_back(first_failed);

  // 4. Restore host memory. That goes on in later turns, and the executor stays until it is over.
  executors_.end_epoch(device_copies_.needs_fence());

  // 5. Set the fence behind the copies of step 3, which read the executor's undo pages.
  const bool fenced = had_memory_for([this] { device_copies_.end_epoch(); });
  return noted && rolled_back && fenced;
}

void Channel::break_down() noexcept {
  broken_ = true;
  sampler_.stop();
  gates_.clear();
  links_.close_all();
  fault_.reset();
}

void Channel::free_memory() {
  executors_.clear();
  memory_.clear();
  probes_.free_memory();
}

void Channel::start(Job job) {
  sampler_.start();
  executor_->start(std::move(job));
  pump_.schedule();
  memory_.note_use();
}

void Channel::release(std::uint64_t key) {
  executor_->release(key);
  gates_.expect_soon();
  if ((key & transfer_bit) != 0) pump_.schedule();
}

void Channel::pump() {
  if (executor_ == nullptr || broken_) return;
  // The next slice is due sooner than a sleeping thread would wake.
  if (has_own_core_ && executor_->reach() != Reach::network && executor_->busy()) {
    reactor_.stay_awake_for(wave_time);
  }
  if (executor_->pump()) resume_.fire_by(Clock::now());
}

/// A wave lasts for a credit, all its hops and an acknowledgement, and waits in queues on the way.
void Channel::deepen() {
  const std::size_t round_trips = 5 + epoch_->members.size() / 2;
  executor_->deepen(round_trips * links_.most_bytes_on_the_way());
  pump_.schedule();
}

/// The first fault ends the epoch, so those that come with it are dropped.
void Channel::note_fault(ChannelFault fault) {
  if (!fault_ || fault.kind == ChannelFault::Kind::memory) fault_ = std::move(fault);
  tell_fault_.schedule();
}

void Channel::on_device_news(void (Executor::*handler)(std::uint64_t), std::uint64_t argument) {
  if (broken_) return;
  (*executor_.*handler)(argument);
  pump_.schedule();
}

// From the links.

void Channel::on_frame(int rank, const FrameHeader& header, std::span<const std::byte> payload) {
  if (header.kind == FrameKind::slice || header.kind == FrameKind::credit ||
      header.kind == FrameKind::extent) {
    executor_->on_frame(rank, header, payload);
    pump_.schedule();
  } else if (header.kind == FrameKind::probe) {
    ProbeFrames::echo(links_.to(rank), header);
  } else if (index_ == 0 && payload.empty()) {
    callbacks_.on_control(rank, header);
  } else {
    on_violation(rank, "it sent a frame that cannot be");
  }
}

std::byte* Channel::place(int rank, const FrameHeader& header) {
  return header.kind == FrameKind::probe ? probes_.place(header) : executor_->place(rank, header);
}

void Channel::on_placed(int rank, const FrameHeader& header) {
  if (header.kind == FrameKind::probe) return ProbeFrames::echo(links_.to(rank), header);
  executor_->on_placed(rank, header);
  pump_.schedule();
}

void Channel::on_remote(int rank, const FrameHeader& header, const RemotePayload& payload) {
  executor_->on_remote(rank, header, payload);
  pump_.schedule();
}

void Channel::on_sent(std::uint64_t token) {
  if (token == ProbeFrames::token) return;
  executor_->on_sent(token);
  pump_.schedule();
}

void Channel::on_link_failed(int rank, const Error& cause) { on_violation(rank, cause.message); }

// From the executor.

bool Channel::send(int rank, const FrameHeader& header, const std::byte* payload,
                   std::uint64_t token) {
  reactor_.counters().bytes_sent += header.length;
  return links_.to(rank).send(header, payload, token);
}

void Channel::copy(cuda::Lease* lease, const cuda::Copy& copy, std::optional<std::uint64_t> token) {
  device_copies_.copy(*lease, copy, token);
}

void Channel::await_stream(cuda::Lease& lease, std::uint64_t key) {
  memory_.slots.add_pinned(lease.copier().slots(index_));
  device_copies_.await_stream(lease, key);
}

void Channel::on_done(std::uint64_t key) { callbacks_.on_done(epoch_->id, key); }

void Channel::on_mismatch(std::uint64_t key, int rank, const std::string& detail) {
  if ((key & transfer_bit) != 0) return on_violation(rank, "it sent other data than it offered");
  note_fault({ChannelFault::Kind::mismatch, key,
              detail.empty() ? ""
                             : fmt::format("{} sent {} {}", epoch_->describe(rank),
                                           epoch_->describe(rank_), detail)});
}

void Channel::on_violation(int rank, const std::string& detail) {
  note_fault({ChannelFault::Kind::link, static_cast<std::uint64_t>(rank), detail});
}

void Channel::on_out_of_memory() { note_fault({ChannelFault::Kind::memory, 0, {}}); }

}  // namespace ferrule
