#include "collectives/runtime/local_peer.h"

#include <algorithm>

#include "collectives/calls/digest.h"
#include "collectives/runtime/link_target.h"
#include "engine/base/diagnostics.h"
#include "engine/base/random.h"

namespace ferrule {
namespace {

using Cause = EpochReport::Cause;

constexpr int link_checks_per_timeout = 4;
/// For a ring, beyond the time in which a master may be away.
constexpr Duration solver_allowance = std::chrono::seconds(5);
constexpr Duration longest_trim_interval = std::chrono::seconds(10);
/// How often to look whether the last attempt of a call has been undone.
constexpr Duration held_interval = std::chrono::milliseconds(1);

Member describe_self(PeerId id, const JoinOptions& options) {
  return {.id = id,
          .site = options.site,
          .reactors = static_cast<std::uint32_t>(options.reactors),
          .timeout_ms = static_cast<std::uint32_t>(options.peer_timeout.count()),
          .allows_clear_data = !options.encrypt,
          .checksums = options.checksums,
          .streams = static_cast<std::uint32_t>(options.streams),
          .max_in_flight_bytes = options.max_in_flight_bytes};
}

}  // namespace

LocalPeer::LocalPeer(std::span<const std::unique_ptr<Reactor>> reactors, const JoinOptions& options,
                     const SecretPtr& secret, bool derived)
    : reactors_(reactors),
      options_(options),
      secret_(secret),
      id_(random_id()),
      self_(describe_self(id_, options)),
      channels_(reactors.size()),
      alarms_(reactors.size()),
      line_(*reactors[0], *Endpoint::parse(options.master, 0), secret,
            std::min(options.peer_timeout, options.connect_timeout),
            {[this](const Address& local) { on_master_open(local); },
             [this](const Message& message) { on_master_message(message); },
             [this](const Error& cause) {
               membership_.on_master_closed(cause, Clock::now());
               follow_up();
             }}),
      checks_(*reactors[0], secret,
              [this](const Result<Findings>& findings) {
                if (findings) return line_.send(*findings);
                abort(fmt::format("this peer cannot open its links: {}", findings.error().message));
              }),
      listener_(*reactors[0], secret, [this](Greeting greeting) { on_link(std::move(greeting)); }),
      membership_(*this, {{self_, options.group, derived, options.min_peers, options.rank_key},
                          options.master,
                          options.connect_timeout,
                          options.join_timeout,
                          options.master_timeout}),
      mailbox_(*this),
      surveyor_(*reactors[0], *this, options.peer_timeout + solver_allowance),
      timer_(*reactors[0], [this] { on_timer(); }),
      link_timer_(*reactors[0], [this] { check_links(); }),
      overdue_timer_(
          *reactors[0],
          [this] {
            lacked_verdict_ = true;
            membership_.expel({ErrorCode::outcome_unknown,
                               "a message timed out, and no verdict came from the master"});
          }),
      held_timer_(*reactors[0], [this] { start_held_jobs(); }) {}

void LocalPeer::join() {
  reactors_[0]->on_failure([this](const char* cause) { collapse(cause); });
  make_channel(0);
  for (std::uint32_t index = 1; index < channels_.size(); ++index) {
    if (!reactors_[index]->call([&] { make_channel(index); })) throw std::bad_alloc();
  }
  membership_.join(Clock::now());
  follow_up();
}

LocalPeer::~LocalPeer() {
  for (std::uint32_t index = 1; index < channels_.size(); ++index) {
    reactors_[index]->call([&] { channels_[index].reset(); });
  }
}

void LocalPeer::make_channel(std::uint32_t index) {
  const auto at_home = [this, index](auto task) {
    index == 0 ? task() : reactors_[0]->post(std::move(task));
  };
  channels_[index] = std::make_unique<Channel>(
      *reactors_[index], index,
      ChannelOptions{options_.zero_copy, secret_,
                     std::min<Duration>(options_.peer_timeout, longest_trim_interval)},
      Channel::Callbacks{[this, at_home](EpochId epoch, std::uint64_t key) {
                           at_home([this, epoch, key] { on_done(epoch, key); });
                         },
                         [this, at_home](EpochId epoch, const ChannelFault& fault) {
                           at_home([this, epoch, fault] { on_fault(epoch, fault); });
                         },
                         [this](int rank, const FrameHeader& header) { on_control(rank, header); },
                         [this, index](EpochId epoch, const std::vector<LinkSample>& samples) {
                           if (index == 0) return on_samples(epoch, index, samples);
                           reactors_[0]->post([this, epoch, index, samples] {
                             on_samples(epoch, index, samples);
                           });
                         }});
  if (index == 0) return;
  alarms_[index].emplace([this] { collapse("one of its reactors ran out of memory"); });
  reactors_[index]->on_failure([this, index](const char*) {
    const bool is_news = !channels_[index]->broken();
    channels_[index]->break_down();
    if (is_news) reactors_[0]->post(*alarms_[index]);
  });
}

template <class Function>
void LocalPeer::on_channel(std::uint32_t index, Function&& task) {
  Channel& channel = *channels_[index];
  if (index == 0) return task(channel);
  reactors_[index]->post([&channel, task = std::forward<Function>(task)] {
    if (!channel.broken()) task(channel);
  });
}

/// Takes the peer out of the group without allocating, and without a word to the state machines.
void LocalPeer::collapse(const char* cause) noexcept {
  if (collapsed_) return;
  collapsed_ = out_of_memory(ErrorCode::outcome_unknown);
  epoch_ = 0;
  for (Timer* timer : {&timer_, &link_timer_, &overdue_timer_}) timer->cancel();
  line_.disconnect();
  listener_.close();
  if (channels_[0]) channels_[0]->break_down();
  std::ignore = end_channels(membership_.committed());
  surveyor_.begin_epoch(nullptr, 0);
  try {
    collapsed_->message = fmt::format("this peer has left the group: {}", cause);
  } catch (const std::bad_alloc&) {
    // The short message stands.
  }
  while (unfinished_ != nullptr) unfinished_->complete(collapse_error());
  out_.set();
}

Error LocalPeer::collapse_error() const noexcept {
  try {
    return *collapsed_;
  } catch (const std::bad_alloc&) {
    return out_of_memory(ErrorCode::outcome_unknown);
  }
}

// From the caller.

bool LocalPeer::enlist(const std::shared_ptr<detail::Operation>& operation) {
  operation->enlist(unfinished_, operation);
  if (collapsed_) operation->complete(collapse_error());
  return !collapsed_;
}

void LocalPeer::submit(std::shared_ptr<CollectiveCall> call) {
  if (!enlist(call)) return;
  membership_.submit(std::move(call), Clock::now());
  follow_up();
}

void LocalPeer::submit(const std::shared_ptr<Transmission>& transmission) {
  if (!enlist(transmission)) return;
  mailbox_.submit(transmission);
  follow_up();
}

void LocalPeer::expire(const detail::Operation& operation) {
  if (collapsed_) return;
  mailbox_.shorten_deadline(operation, Clock::now());
  follow_up();
}

void LocalPeer::leave() {
  leaving_ = true;
  follow_up();
}

void LocalPeer::abort(std::string_view cause) {
  if (!collapsed_) membership_.expel({ErrorCode::outcome_unknown, std::string(cause)});
}

bool LocalPeer::holds_calls() const {
  bool holds = false;
  for (std::size_t index = 0; index < channels_.size(); ++index) {
    reactors_[index]->call([&] { holds = holds || channels_[index]->holds_calls(); });
  }
  return holds;
}

void LocalPeer::free_memory() {
  for (std::size_t index = 0; index < channels_.size(); ++index) {
    reactors_[index]->call([&] { channels_[index]->free_memory(); });
  }
}

void LocalPeer::probe(PeerId peer, Surveyor::Done done) {
  surveyor_.probe(peer, std::move(done));
  follow_up();
}

std::vector<Flow> LocalPeer::flows() const {
  std::vector<Flow> flows;
  bool whole = true;
  for (std::size_t index = 0; index < channels_.size(); ++index) {
    reactors_[index]->call([&] {
      try {
        channels_[index]->append_flows(flows);
      } catch (const std::bad_alloc&) {
        whole = false;  // That is for the one who asked, and no reason to leave the group.
      }
    });
  }
  if (!whole) throw std::bad_alloc();
  return flows;
}

Census LocalPeer::census() const {
  const std::lock_guard lock(census_mutex_);
  return census_;
}

// From the world.

void LocalPeer::on_master_open(const Address& local) {
  master_address_ = line_.remote();
  if (!listener_.is_open()) {
    if (auto open = listener_.open(options_, local, line_.master_wildcard(), self_); !open)
      return membership_.expel(open.error());
  }
  membership_.on_master_open(self_, Clock::now());
  surveyor_.on_master_open();
  follow_up();
}

void LocalPeer::on_master_message(const Message& message) {
  membership_.on_master_message(message, Clock::now());
  if (const auto* inquiry = std::get_if<Inquiry>(&message);
      inquiry != nullptr && epoch_ != 0 && inquiry->epoch == epoch_) {
    checks_.start(*addresses_, view_->rank, *inquiry);
  }
  const auto* reply = std::get_if<HeartbeatReply>(&message);
  if (reply != nullptr) surveyor_.on_heartbeat_reply(*reply);
  // A successor that has only just met us knows nothing of the run yet.
  if (reply != nullptr && reply->peers_in_group > 0) {
    const std::lock_guard lock(census_mutex_);
    census_ = {reply->peers_in_run, reply->peers_in_group, reply->groups, reply->largest_group};
  }
  follow_up();
}

void LocalPeer::on_link(Greeting greeting) {
  if (greeting.hello.kind == FrameKind::check_hello) {
    return checks_.echo(std::move(greeting.connection));
  }
  const auto shared = std::make_shared<Greeting>(std::move(greeting));
  on_channel(HelloTerms::of(shared->hello).channel,
             [shared](Channel& channel) { channel.accept(std::move(*shared)); });
}

void LocalPeer::on_control(int rank, const FrameHeader& header) {
  if (header.kind == FrameKind::vote || header.kind == FrameKind::announce) {
    membership_.on_frame(rank, header, Clock::now());
  } else if (header.kind == FrameKind::probe_echo) {
    surveyor_.on_echo(rank, header.tag);
  } else if (!mailbox_.on_frame(rank, header)) {
    membership_.suspend(Cause::link_failed, rank, "it sent a frame that cannot be", Clock::now());
  }
  follow_up();
}

void LocalPeer::on_done(EpochId epoch, std::uint64_t key) {
  if (epoch != epoch_) return;
  if ((key & transfer_bit) != 0) {
    mailbox_.on_done(key);
  } else if (--progress_[key % call_window].working == 0) {
    membership_.on_held(key, Clock::now());
  }
  follow_up();
}

void LocalPeer::on_fault(EpochId epoch, const ChannelFault& fault) {
  if (epoch != epoch_) return;
  if (fault.kind == ChannelFault::Kind::memory) {
    return membership_.expel({ErrorCode::outcome_unknown, "this peer ran out of memory"});
  }
  if (fault.kind == ChannelFault::Kind::link)
    surveyor_.on_link_failed(static_cast<int>(fault.subject));
  membership_.suspend(fault.kind == ChannelFault::Kind::link ? Cause::link_failed : Cause::mismatch,
                      fault.subject, fault.detail, Clock::now());
  follow_up();
}

void LocalPeer::on_samples(EpochId epoch, std::uint32_t channel,
                           std::span<const LinkSample> samples) {
  if (epoch == epoch_) load_meter_.add(samples, channel, channels_in_use_);
}

void LocalPeer::on_timer() {
  const TimePoint now = Clock::now();
  if (!membership_.attached()) membership_.on_master_obstacle(line_.obstacle());
  if (membership_.lacks_verdict(now)) lacked_verdict_ = true;
  membership_.tick(now);
  if (mailbox_.next_tick() <= now && !mailbox_.expire(now)) {
    membership_.suspend(Cause::asked, 0, {}, now);
    overdue_timer_.fire_by(now + options_.peer_timeout + std::chrono::seconds(1));
  }
  follow_up();
}

void LocalPeer::check_links() {
  checking_links_ = false;
  // Our last frames may lie in an unproven link, while we are idle and their receiver is not.
  if (epoch_ == 0 || !(busy() || channels_[0]->has_unproven_link())) return;
  const Duration interval = options_.peer_timeout / link_checks_per_timeout;
  for (std::uint32_t index = 0; index < channels_in_use_; ++index) {
    on_channel(index, [interval](Channel& channel) {
      channel.check_links(link_checks_per_timeout, interval);
    });
  }
  schedule_link_check();
}

void LocalPeer::schedule_link_check() {
  if (!std::exchange(checking_links_, true)) {
    link_timer_.fire_by(Clock::now() + options_.peer_timeout / link_checks_per_timeout);
  }
}

void LocalPeer::follow_up() {
  if (collapsed_ || membership_.out()) return;
  if (leaving_ && !mailbox_.busy()) membership_.leave(Clock::now());
  timer_.fire_by(std::min(membership_.next_tick(), mailbox_.next_tick()));
  if (epoch_ != 0 && busy()) schedule_link_check();
  load_meter_.set_in_call(busy());
}

// From the state machines.

void LocalPeer::start(Call& started) {
  auto& call = static_cast<CollectiveCall&>(started);
  if (call.is_poll()) {
    call.ballot = {static_cast<std::uint32_t>(membership_.last_reply().waiting),
                   !membership_.attached()};
  }
  const Request& request = call.request;
  Job job{.key = call.number,
          .digest = call.digest,
          .plan = planner_->plan_for(call),
          .input = bytes_of(request.input).data(),
          .output = bytes_of(request.output).data(),
          .residual = bytes_of(request.options.quantize.residual).data(),
          .op = request.op,
          .scale = request.options.scale,
          .peers = static_cast<std::uint32_t>(call.shape.peers),
          .load_lease = call.lease,
          .store_lease = call.lease,
          .borrower = &call};
  if (request.options.quantize.rounding == Rounding::stochastic) {
    job.noise = static_cast<std::uint32_t>(digest_of_values(call.number, planner_->rank()));
  }
  ++call.report.attempts;
  call.report.bytes_sent = job.plan->bytes_sent;
  call.report.bytes_received = job.plan->bytes_received;
  call.ran_in = view_;
  if (held_jobs_.empty() && !call.is_held()) return start_channels(job);
  held_jobs_.push(std::move(job));
  held_timer_.fire_by(Clock::now() + held_interval);
}

void LocalPeer::start_held_jobs() {
  while (!held_jobs_.empty() && !held_jobs_.front().borrower->is_held()) {
    start_channels(held_jobs_.pop());
  }
  if (!held_jobs_.empty()) held_timer_.fire_by(Clock::now() + held_interval);
}

void LocalPeer::start_channels(const Job& job) {
  const std::uint32_t channels = std::min(channels_in_use_, job.plan->waves);
  progress_[job.key % call_window] = {channels, channels};
  for (std::uint32_t index = 0; index < channels; ++index) {
    on_channel(index, [job](Channel& channel) { channel.start(job); });
  }
}

void LocalPeer::release(std::uint64_t call) {
  for (std::uint32_t index = 0; index < progress_[call % call_window].channels; ++index) {
    on_channel(index, [call](Channel& channel) { channel.release(call); });
  }
}

void LocalPeer::send(int rank, const FrameHeader& header) { channels_[0]->send(rank, header); }

void LocalPeer::send_survey(const Survey& survey) {
  if (membership_.attached()) line_.send(survey);
}

void LocalPeer::send_master(const Message& message) {
  if (const auto* of_calls = std::get_if<EpochReport>(&message)) {
    EpochReport report = *of_calls;
    report.messaging = mailbox_.busy();
    report.delivered = report.cause == Cause::link_failed &&
                       mailbox_.has_delivered(view_->epoch->members[report.subject].id);
    return line_.send(report);
  }
  const auto* plain = std::get_if<Heartbeat>(&message);
  if (plain == nullptr || epoch_ == 0) return line_.send(message);
  Heartbeat heartbeat = *plain;
  load_meter_.report(heartbeat, Clock::now());
  surveyor_.on_loads(heartbeat.links);
  line_.send(heartbeat);
}

void LocalPeer::end_epoch(std::uint64_t first_failed) {
  epoch_ = 0;
  overdue_timer_.cancel();
  if (!end_channels(first_failed)) throw std::bad_alloc();
}

/// False if a channel has run out of memory.
bool LocalPeer::end_channels(std::uint64_t first_failed) noexcept {
  checks_.stop();
  held_timer_.cancel();
  while (!held_jobs_.empty()) held_jobs_.pop();
  bool whole = !channels_[0] || channels_[0]->end_epoch(first_failed);
  for (std::uint32_t index = 1; index < channels_in_use_; ++index) {
    reactors_[index]->call([&] { whole = channels_[index]->end_epoch(first_failed) && whole; });
  }
  return whole;
}

void LocalPeer::begin_epoch(const EpochPtr& epoch, int rank) {
  epoch_ = epoch->id;
  roster_ = epoch->roster;
  view_ = View::of(epoch, id_, view_.get());
  addresses_ = as_seen_from_here(epoch, master_address_);
  channels_in_use_ = static_cast<std::uint32_t>(channels_.size());
  for (const Member& member : epoch->members)
    channels_in_use_ = std::min(channels_in_use_, member.reactors);
  for (std::uint32_t index = 0; index < channels_in_use_; ++index) {
    on_channel(index, [seen = addresses_, rank, channels = channels_in_use_](Channel& channel) {
      channel.begin_epoch(seen, rank, channels);
    });
  }
  planner_.emplace(*epoch, rank, Budget::of(epoch->max_in_flight_bytes(), channels_in_use_));
  listener_.begin_epoch(addresses_, channels_in_use_);
  load_meter_.begin_epoch(epoch->id);
  surveyor_.begin_epoch(epoch, rank);
  mailbox_.begin_epoch(epoch, rank, Clock::now());
}

void LocalPeer::on_out(const Error& error) {
  timer_.cancel();
  link_timer_.cancel();
  planner_.reset();
  listener_.close();
  mailbox_.fail_all(error);
  surveyor_.begin_epoch(nullptr, 0);
  out_.set();
}

}  // namespace ferrule
