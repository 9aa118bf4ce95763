#include "collectives/runtime/node.h"

#include <algorithm>

#include "collectives/calls/digest.h"
#include "collectives/runtime/link_target.h"
#include "engine/base/diagnostics.h"
#include "engine/base/random.h"

namespace ferrule {
namespace {

using Cause = Testimony::Cause;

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

Node::Node(std::span<const std::unique_ptr<Reactor>> reactors, const JoinOptions& options,
           const SecretPtr& secret, bool derived)
    : reactors_(reactors),
      options_(options),
      secret_(secret),
      id_(random_id()),
      self_(describe_self(id_, options)),
      lanes_(reactors.size()),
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
      port_(*reactors[0], secret, [this](Greeting greeting) { on_link(std::move(greeting)); }),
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

void Node::join() {
  reactors_[0]->on_failure([this](const char* cause) { collapse(cause); });
  make_lane(0);
  for (std::uint32_t index = 1; index < lanes_.size(); ++index) {
    if (!reactors_[index]->call([&] { make_lane(index); })) throw std::bad_alloc();
  }
  membership_.join(Clock::now());
  follow_up();
}

Node::~Node() {
  for (std::uint32_t index = 1; index < lanes_.size(); ++index) {
    reactors_[index]->call([&] { lanes_[index].reset(); });
  }
}

void Node::make_lane(std::uint32_t index) {
  const auto at_home = [this, index](auto task) {
    index == 0 ? task() : reactors_[0]->post(std::move(task));
  };
  lanes_[index] = std::make_unique<Lane>(
      *reactors_[index], index,
      LaneOptions{options_.zero_copy, secret_,
                  std::min<Duration>(options_.peer_timeout, longest_trim_interval)},
      Lane::Callbacks{[this, at_home](EpochId epoch, std::uint64_t key) {
                        at_home([this, epoch, key] { on_done(epoch, key); });
                      },
                      [this, at_home](EpochId epoch, const LaneFault& fault) {
                        at_home([this, epoch, fault] { on_fault(epoch, fault); });
                      },
                      [this](int rank, const FrameHeader& header) { on_control(rank, header); },
                      [this, index](EpochId epoch, const std::vector<LinkSample>& samples) {
                        if (index == 0) return on_samples(epoch, index, samples);
                        reactors_[0]->post(
                            [this, epoch, index, samples] { on_samples(epoch, index, samples); });
                      }});
  if (index == 0) return;
  alarms_[index].emplace([this] { collapse("one of its reactors ran out of memory"); });
  reactors_[index]->on_failure([this, index](const char*) {
    const bool is_news = !lanes_[index]->broken();
    lanes_[index]->break_down();
    if (is_news) reactors_[0]->post(*alarms_[index]);
  });
}

template <class Function>
void Node::on_lane(std::uint32_t index, Function&& task) {
  Lane& lane = *lanes_[index];
  if (index == 0) return task(lane);
  reactors_[index]->post([&lane, task = std::forward<Function>(task)] {
    if (!lane.broken()) task(lane);
  });
}

/// Takes the peer out of the group without allocating, and without a word to the state machines.
void Node::collapse(const char* cause) noexcept {
  if (collapsed_) return;
  collapsed_ = out_of_memory(ErrorCode::outcome_unknown);
  epoch_ = 0;
  for (Timer* timer : {&timer_, &link_timer_, &overdue_timer_}) timer->cancel();
  line_.disconnect();
  port_.close();
  if (lanes_[0]) lanes_[0]->break_down();
  std::ignore = end_lanes(membership_.committed());
  surveyor_.begin_epoch(nullptr, 0);
  try {
    collapsed_->message = fmt::format("this peer has left the group: {}", cause);
  } catch (const std::bad_alloc&) {
    // The short message stands.
  }
  while (unfinished_ != nullptr) unfinished_->complete(collapse_error());
  out_.set();
}

Error Node::collapse_error() const noexcept {
  try {
    return *collapsed_;
  } catch (const std::bad_alloc&) {
    return out_of_memory(ErrorCode::outcome_unknown);
  }
}

// From the caller.

bool Node::enlist(const std::shared_ptr<detail::Operation>& operation) {
  operation->enlist(unfinished_, operation);
  if (collapsed_) operation->complete(collapse_error());
  return !collapsed_;
}

void Node::submit(std::shared_ptr<CollectiveCall> call) {
  if (!enlist(call)) return;
  membership_.submit(std::move(call), Clock::now());
  follow_up();
}

void Node::submit(const std::shared_ptr<Transmission>& transmission) {
  if (!enlist(transmission)) return;
  mailbox_.submit(transmission);
  follow_up();
}

void Node::expire(const detail::Operation& operation) {
  if (collapsed_) return;
  mailbox_.shorten_deadline(operation, Clock::now());
  follow_up();
}

void Node::leave() {
  leaving_ = true;
  follow_up();
}

void Node::abort(std::string_view cause) {
  if (!collapsed_) membership_.expel({ErrorCode::outcome_unknown, std::string(cause)});
}

bool Node::holds_calls() const {
  bool holds = false;
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    reactors_[index]->call([&] { holds = holds || lanes_[index]->holds_calls(); });
  }
  return holds;
}

void Node::free_memory() {
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    reactors_[index]->call([&] { lanes_[index]->free_memory(); });
  }
}

void Node::probe(PeerId peer, Surveyor::Done done) {
  surveyor_.probe(peer, std::move(done));
  follow_up();
}

std::vector<Flow> Node::flows() const {
  std::vector<Flow> flows;
  bool whole = true;
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    reactors_[index]->call([&] {
      try {
        lanes_[index]->append_flows(flows);
      } catch (const std::bad_alloc&) {
        whole = false;  // That is for the one who asked, and no reason to leave the group.
      }
    });
  }
  if (!whole) throw std::bad_alloc();
  return flows;
}

Census Node::census() const {
  const std::lock_guard lock(census_mutex_);
  return census_;
}

// From the world.

void Node::on_master_open(const Address& local) {
  master_address_ = line_.remote();
  if (!port_.is_open()) {
    if (auto open = port_.open(options_, local, line_.master_wildcard(), self_); !open)
      return membership_.expel(open.error());
  }
  membership_.on_master_open(self_, Clock::now());
  surveyor_.on_master_open();
  follow_up();
}

void Node::on_master_message(const Message& message) {
  membership_.on_master_message(message, Clock::now());
  if (const auto* inquiry = std::get_if<Inquiry>(&message);
      inquiry != nullptr && epoch_ != 0 && inquiry->epoch == epoch_) {
    checks_.start(*addresses_, view_->rank, *inquiry);
  }
  const auto* outlook = std::get_if<Outlook>(&message);
  if (outlook != nullptr) surveyor_.on_outlook(*outlook);
  // A successor that has only just met us knows nothing of the run yet.
  if (outlook != nullptr && outlook->peers_in_group > 0) {
    const std::lock_guard lock(census_mutex_);
    census_ = {outlook->peers_in_run, outlook->peers_in_group, outlook->groups,
               outlook->largest_group};
  }
  follow_up();
}

void Node::on_link(Greeting greeting) {
  if (greeting.hello.kind == FrameKind::check_hello) {
    return checks_.echo(std::move(greeting.connection));
  }
  const auto shared = std::make_shared<Greeting>(std::move(greeting));
  on_lane(HelloTerms::of(shared->hello).lane,
          [shared](Lane& lane) { lane.accept(std::move(*shared)); });
}

void Node::on_control(int rank, const FrameHeader& header) {
  if (header.kind == FrameKind::vote || header.kind == FrameKind::announce) {
    membership_.on_frame(rank, header, Clock::now());
  } else if (header.kind == FrameKind::probe_echo) {
    surveyor_.on_echo(rank, header.tag);
  } else if (!mailbox_.on_frame(rank, header)) {
    membership_.suspend(Cause::link_failed, rank, "it sent a frame that cannot be", Clock::now());
  }
  follow_up();
}

void Node::on_done(EpochId epoch, std::uint64_t key) {
  if (epoch != epoch_) return;
  if ((key & transfer_bit) != 0) {
    mailbox_.on_done(key);
  } else if (--progress_[key % call_window].working == 0) {
    membership_.on_held(key, Clock::now());
  }
  follow_up();
}

void Node::on_fault(EpochId epoch, const LaneFault& fault) {
  if (epoch != epoch_) return;
  if (fault.kind == LaneFault::Kind::memory) {
    return membership_.expel({ErrorCode::outcome_unknown, "this peer ran out of memory"});
  }
  if (fault.kind == LaneFault::Kind::link)
    surveyor_.on_link_failed(static_cast<int>(fault.subject));
  membership_.suspend(fault.kind == LaneFault::Kind::link ? Cause::link_failed : Cause::mismatch,
                      fault.subject, fault.detail, Clock::now());
  follow_up();
}

void Node::on_samples(EpochId epoch, std::uint32_t lane, std::span<const LinkSample> samples) {
  if (epoch == epoch_) load_meter_.add(samples, lane, lanes_in_use_);
}

void Node::on_timer() {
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

void Node::check_links() {
  checking_links_ = false;
  // Our last frames may lie in an unproven link, while we are idle and their receiver is not.
  if (epoch_ == 0 || !(busy() || lanes_[0]->has_unproven_link())) return;
  const Duration interval = options_.peer_timeout / link_checks_per_timeout;
  for (std::uint32_t index = 0; index < lanes_in_use_; ++index) {
    on_lane(index, [interval](Lane& lane) { lane.check_links(link_checks_per_timeout, interval); });
  }
  schedule_link_check();
}

void Node::schedule_link_check() {
  if (!std::exchange(checking_links_, true)) {
    link_timer_.fire_by(Clock::now() + options_.peer_timeout / link_checks_per_timeout);
  }
}

void Node::follow_up() {
  if (collapsed_ || membership_.out()) return;
  if (leaving_ && !mailbox_.busy()) membership_.leave(Clock::now());
  timer_.fire_by(std::min(membership_.next_tick(), mailbox_.next_tick()));
  if (epoch_ != 0 && busy()) schedule_link_check();
  load_meter_.set_in_call(busy());
}

// From the state machines.

void Node::start(Call& started) {
  auto& call = static_cast<CollectiveCall&>(started);
  if (call.is_poll()) {
    call.ballot = {static_cast<std::uint32_t>(membership_.outlook().waiting),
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
  if (held_jobs_.empty() && !call.is_held()) return start_lanes(job);
  held_jobs_.push(std::move(job));
  held_timer_.fire_by(Clock::now() + held_interval);
}

void Node::start_held_jobs() {
  while (!held_jobs_.empty() && !held_jobs_.front().borrower->is_held()) {
    start_lanes(held_jobs_.pop());
  }
  if (!held_jobs_.empty()) held_timer_.fire_by(Clock::now() + held_interval);
}

void Node::start_lanes(const Job& job) {
  const std::uint32_t lanes = std::min(lanes_in_use_, job.plan->waves);
  progress_[job.key % call_window] = {lanes, lanes};
  for (std::uint32_t index = 0; index < lanes; ++index) {
    on_lane(index, [job](Lane& lane) { lane.start(job); });
  }
}

void Node::release(std::uint64_t call) {
  for (std::uint32_t index = 0; index < progress_[call % call_window].lanes; ++index) {
    on_lane(index, [call](Lane& lane) { lane.release(call); });
  }
}

void Node::send(int rank, const FrameHeader& header) { lanes_[0]->send(rank, header); }

void Node::send_survey(const Survey& survey) {
  if (membership_.attached()) line_.send(survey);
}

void Node::send_master(const Message& message) {
  if (const auto* of_calls = std::get_if<Testimony>(&message)) {
    Testimony testimony = *of_calls;
    testimony.messaging = mailbox_.busy();
    testimony.delivered = testimony.cause == Cause::link_failed &&
                          mailbox_.has_delivered(view_->epoch->members[testimony.subject].id);
    return line_.send(testimony);
  }
  const auto* plain = std::get_if<Heartbeat>(&message);
  if (plain == nullptr || epoch_ == 0) return line_.send(message);
  Heartbeat heartbeat = *plain;
  load_meter_.report(heartbeat, Clock::now());
  surveyor_.on_loads(heartbeat.links);
  line_.send(heartbeat);
}

void Node::end_epoch(std::uint64_t first_failed) {
  epoch_ = 0;
  overdue_timer_.cancel();
  if (!end_lanes(first_failed)) throw std::bad_alloc();
}

/// False if a lane has run out of memory.
bool Node::end_lanes(std::uint64_t first_failed) noexcept {
  checks_.stop();
  held_timer_.cancel();
  while (!held_jobs_.empty()) held_jobs_.pop();
  bool whole = !lanes_[0] || lanes_[0]->end_epoch(first_failed);
  for (std::uint32_t index = 1; index < lanes_in_use_; ++index) {
    reactors_[index]->call([&] { whole = lanes_[index]->end_epoch(first_failed) && whole; });
  }
  return whole;
}

void Node::begin_epoch(const EpochPtr& epoch, int rank) {
  epoch_ = epoch->id;
  roster_ = epoch->roster;
  view_ = View::of(epoch, id_, view_.get());
  addresses_ = as_seen_from_here(epoch, master_address_);
  lanes_in_use_ = static_cast<std::uint32_t>(lanes_.size());
  for (const Member& member : epoch->members)
    lanes_in_use_ = std::min(lanes_in_use_, member.reactors);
  for (std::uint32_t index = 0; index < lanes_in_use_; ++index) {
    on_lane(index, [seen = addresses_, rank, lanes = lanes_in_use_](Lane& lane) {
      lane.begin_epoch(seen, rank, lanes);
    });
  }
  planner_.emplace(*epoch, rank, Budget::of(epoch->max_in_flight_bytes(), lanes_in_use_));
  port_.begin_epoch(addresses_, lanes_in_use_);
  load_meter_.begin_epoch(epoch->id);
  surveyor_.begin_epoch(epoch, rank);
  mailbox_.begin_epoch(epoch, rank, Clock::now());
}

void Node::on_out(const Error& error) {
  timer_.cancel();
  link_timer_.cancel();
  planner_.reset();
  port_.close();
  mailbox_.fail_all(error);
  surveyor_.begin_epoch(nullptr, 0);
  out_.set();
}

}  // namespace ferrule
