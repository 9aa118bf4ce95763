#include "collectives/runtime/channel.h"

#include <sys/resource.h>

#include <algorithm>

#include "collectives/ring/probe.h"
#include "collectives/runtime/link_target.h"
#include "cuda/copier.h"
#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

/// Small, since all of a user's processes share a memlock limit that is usually 8 MiB.
constexpr std::size_t registered_bytes = 2 * mib;

constexpr std::uint64_t probe_token = UINT64_MAX;

/// For each of that many links, so that they leave the application half of its descriptors.
std::size_t streams_within_limit(std::size_t links) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::clamp<std::size_t>(files.rlim_cur / (2 * links), 2, max_streams);
}

}  // namespace

Channel::Channel(Reactor& reactor, std::uint32_t index, ChannelOptions options, Callbacks callbacks)
    : reactor_(reactor),
      index_(index),
      options_(std::move(options)),
      callbacks_(std::move(callbacks)),
      slots_(reactor.counters().staging_bytes),
      undo_pages_(reactor.counters().undo_bytes),
      pump_(reactor, [this] { pump(); }),
      resume_(reactor, [this] { pump(); }),
      trim_(reactor, [this] { trim(); }),
      report_(reactor,
              [this] {
                if (const auto fault = std::exchange(fault_, {}))
                  callbacks_.on_fault(epoch_->id, *fault);
              }),
      sampler_(reactor, index, links_,
               {[this] { return executor_->busy(); },
                [this](const std::vector<LinkSample>& samples) {
                  callbacks_.on_samples(epoch_->id, samples);
                  deepen();
                }}),
      executors_(reactor) {
  if (Offload* offload = reactor.offload()) {
    if (const auto memory = slots_.grow(registered_bytes)) offload->register_memory(*memory);
  }
}

void Channel::begin_epoch(EpochPtr epoch, int rank, std::uint32_t channels) {
  epoch_ = std::move(epoch);
  rank_ = rank;
  affordable_streams_ = streams_within_limit(epoch_->members.size() * channels);
  const bool on_one_host =
      std::all_of(epoch_->members.begin(), epoch_->members.end(),
                  [&](const Member& member) { return member.host == epoch_->members[rank].host; });
  executor_ = &executors_.begin_epoch(
      static_cast<ExecutorIo&>(*this), slots_, undo_pages_, Executor::Share{index_, channels},
      Budget::of(epoch_->max_in_flight_bytes(), channels), on_one_host);
  sampler_.begin_epoch(epoch_);
  // The other end of a bypass may be unable to knock.
  for (const Bypass& bypass : epoch_->bypasses) {
    const int listener =
        bypass.dialler == epoch_->members[rank].id ? epoch_->rank_of(bypass.listener) : -1;
    if (listener >= 0 && listener != rank) link_to(listener).open();
  }
}

bool Channel::end_epoch(std::uint64_t first_failed) noexcept {
  bool whole = true;
  try {
    sampler_.end_epoch();
    relayed_.clear();
    for (const auto& [rank, link] : links_) {
      if (link.relayed()) relayed_.insert(epoch_->members[rank].id);
    }
  } catch (const std::bad_alloc&) {
    whole = false;
  }
  links_.clear();
  resume_.cancel();
  fault_.reset();
  if (executor_ == nullptr) return whole;
  whole = std::exchange(executor_, nullptr)->roll_back(first_failed) && whole;
  executors_.end_epoch(copier_ != nullptr);
  try {
    if (cuda::Copier* copier = std::exchange(copier_, nullptr)) {
      copier->fence([this] { reactor_.post([this] { executors_.on_fence(); }); });
    }
  } catch (const std::bad_alloc&) {
    whole = false;
  }
  return whole;
}

void Channel::break_down() noexcept {
  broken_ = true;
  sampler_.stop();
  links_.clear();
  fault_.reset();
}

void Channel::free_memory() {
  trim_.cancel();
  executors_.clear();
  slots_.clear();
  undo_pages_.clear();
  probe_sink_ = decltype(probe_sink_)();
}

void Channel::trim() {
  // The copier keeps the pages of slots registered with CUDA, so those must stay mapped.
  if (!serves_device_) slots_.trim();
  undo_pages_.trim();
  if ((!serves_device_ && slots_.can_shrink()) || undo_pages_.can_shrink() ||
      (executor_ && executor_->busy())) {
    trim_.fire_by(Clock::now() + options_.trim_interval);
  }
}

Link& Channel::link_to(int rank) {
  if (const auto found = links_.find(rank); found != links_.end()) return found->second;
  LinkTarget target =
      link_target(*epoch_, rank_, rank, index_, relayed_.contains(epoch_->members[rank].id));
  target.zero_copy = options_.zero_copy;
  target.affordable_streams = affordable_streams_;
  target.routes.secret = options_.secret;
  return links_
      .try_emplace(rank, reactor_, slots_, std::move(target), static_cast<LinkHandler&>(*this))
      .first->second;
}

void Channel::accept(Greeting greeting) {
  const auto rank = static_cast<int>(greeting.hello.tag);
  link_to(rank).accept(std::move(greeting));
}

void Channel::start(Job job) {
  sampler_.start();
  executor_->start(std::move(job));
  pump_.schedule();
  if (!trim_.is_set()) trim_.fire_by(Clock::now() + options_.trim_interval);
}

void Channel::release(std::uint64_t key) {
  executor_->release(key);
  if ((key & transfer_bit) != 0) pump_.schedule();
}

void Channel::send_probe(int rank, std::size_t bytes) {
  static const std::array<std::byte, probe_frame_bytes> zeros{};
  FrameHeader header{.kind = FrameKind::probe};
  header.length = bytes;
  link_to(rank).send(header, zeros.data(), probe_token);
}

bool Channel::is_relayed(int rank) const {
  const auto found = links_.find(rank);
  return found != links_.end() && found->second.relayed();
}

/// A wave lasts for a credit, all its hops and an acknowledgement, and waits in queues on the way.
void Channel::deepen() {
  const std::size_t round_trips = 5 + epoch_->members.size() / 2;
  for (const auto& [rank, link] : links_) executor_->deepen(round_trips * link.bytes_on_the_way());
  pump_.schedule();
}

void Channel::check_links(int patience, Duration interval) {
  for (auto& [rank, link] : links_) link.check_alive(patience, interval);
}

bool Channel::has_unproven_link() const {
  return std::any_of(links_.begin(), links_.end(),
                     [](const auto& entry) { return entry.second.unproven(); });
}

void Channel::pump() {
  if (executor_ != nullptr && !broken_ && executor_->pump()) resume_.fire_by(Clock::now());
}

/// The first fault ends the epoch, so those that come with it are dropped.
void Channel::report(ChannelFault fault) {
  if (!fault_ || fault.kind == ChannelFault::Kind::memory) fault_ = std::move(fault);
  report_.schedule();
}

void Channel::on_frame(int rank, const FrameHeader& header, std::span<const std::byte> payload) {
  if (header.kind == FrameKind::slice || header.kind == FrameKind::credit ||
      header.kind == FrameKind::extent) {
    executor_->on_frame(rank, header, payload);
    pump_.schedule();
  } else if (header.kind == FrameKind::probe) {
    send(rank, {.kind = FrameKind::probe_echo, .tag = header.length});
  } else if (index_ == 0 && payload.empty()) {
    callbacks_.on_control(rank, header);
  } else {
    on_violation(rank, "it sent a frame that cannot be");
  }
}

std::byte* Channel::place(int rank, const FrameHeader& header) {
  if (header.kind != FrameKind::probe) return executor_->place(rank, header);
  probe_sink_.resize(probe_frame_bytes);
  return header.length <= probe_sink_.size() ? probe_sink_.data() : nullptr;
}

void Channel::on_placed(int rank, const FrameHeader& header) {
  if (header.kind == FrameKind::probe) return on_frame(rank, header, {});
  executor_->on_placed(rank, header);
  pump_.schedule();
}

void Channel::on_sent(std::uint64_t token) {
  if (token == probe_token) return;
  executor_->on_sent(token);
  pump_.schedule();
}

void Channel::on_link_failed(int rank, const Error& cause) { on_violation(rank, cause.message); }

bool Channel::send(int rank, const FrameHeader& header, const std::byte* payload,
                   std::uint64_t token) {
  reactor_.counters().bytes_sent += header.length;
  return link_to(rank).send(header, payload, token);
}

template <void (Executor::*handler)(std::uint64_t)>
Task Channel::relay(std::uint64_t argument) {
  return [this, argument] {
    reactor_.post([this, argument] {
      // The news of past epochs comes before their fences, and this epoch's after them.
      if (broken_ || executors_.awaits_fence()) return;
      (*executor_.*handler)(argument);
      pump_.schedule();
    });
  };
}

void Channel::copy(cuda::Lease* lease, const cuda::Copy& copy, std::optional<std::uint64_t> token) {
  lease->copy(copy, token ? relay<&Executor::on_copied>(*token) : Task());
}

void Channel::await_stream(cuda::Lease& lease, std::uint64_t key) {
  copier_ = &lease.copier();
  serves_device_ = true;
  lease.when_ready(relay<&Executor::on_stream_ready>(key));
}

void Channel::on_done(std::uint64_t key) { callbacks_.on_done(epoch_->id, key); }

void Channel::on_mismatch(std::uint64_t key, int rank, const std::string& detail) {
  if ((key & transfer_bit) != 0) return on_violation(rank, "it sent other data than it offered");
  report({ChannelFault::Kind::mismatch, key,
          detail.empty() ? ""
                         : fmt::format("{} sent {} {}", epoch_->describe(rank),
                                       epoch_->describe(rank_), detail)});
}

void Channel::on_violation(int rank, const std::string& detail) {
  report({ChannelFault::Kind::link, static_cast<std::uint64_t>(rank), detail});
}

void Channel::on_out_of_memory() { report({ChannelFault::Kind::memory, 0, {}}); }

}  // namespace ferrule
