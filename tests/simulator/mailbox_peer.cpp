#include "tests/simulator/mailbox_peer.h"

#include <algorithm>

namespace ferrule::simulator {

MailboxPeer::MailboxPeer(MailboxGroup& group, PeerId id)
    : Process{fmt::format("box{}", id), id},
      id(id),
      group_(group),
      world_(group.world),
      alarm_(world_, *this, [this] {
        if (mailbox_.next_tick() <= world_.now() && !mailbox_.expire(world_.now())) {
          world_.count(Counter::message_timed_out_moving);
          group_.end_epoch();
        }
        follow_up();
      }) {}

void MailboxPeer::follow_up() {
  group_.judge.after_step(id, *epoch_, !running());
  for (const auto& [key, job] : jobs_) {
    for (const void* buffer : std::array<const void*, 2>{job.input, job.output}) {
      MailboxJudge::require(buffer == nullptr || !buffers_.at(buffer)->ended,
                            "message memory: {} returns a buffer that the executor has", name);
    }
  }
  alarm_.fire_by(mailbox_.next_tick());
}

void MailboxPeer::adopt(const EpochPtr& epoch) {
  world_.trace(name, "begins epoch {}: {}", epoch->number, epoch->change);
  // What we have sent may still arrive after we have closed a link.
  for (auto& [key, wire] : wires_) wire.cut = wire.cut || world_.random.percent(50);
  jobs_.clear();
  epoch_ = epoch;
  rank_ = epoch->rank_of(id);
  mailbox_.begin_epoch(epoch, rank_, world_.now());
  follow_up();
  while (!early_.empty() && early_.begin()->first == epoch->number) {
    early_.extract(early_.begin()).mapped()();
  }
}

void MailboxPeer::call(bool sending, TimePoint deadline) {
  Random& random = world_.random;
  if (!view_ || random.percent(50)) view_ = View::of(epoch_, id, nullptr);
  const std::vector<Member>& members = view_->epoch->members;
  MessageCall& entry = group_.judge.add(id);
  Transmission& call = *entry.call;
  entry.words.fill(sending ? entry.number : UINT64_MAX);
  buffers_[entry.words.data()] = &entry;
  call.view = view_;
  call.sending = sending;
  call.data = borrow(entry.words.data(), random.percent(5) ? 1 : 2);
  call.peer = sending || random.percent(60) ? members[random.below(members.size())].id : 0;
  call.tag = random.percent(80) ? 7 : internal_tag_bit | 7;
  call.deadline = deadline;
  world_.trace(name, "call {} {} box{}: {} words with tag {:x}, until {:.6f}", entry.number,
               sending ? "sends to" : "receives from", call.peer, call.data.count, call.tag,
               to_seconds(deadline.time_since_epoch()));
  mailbox_.submit(entry.call);
  follow_up();
}

void MailboxPeer::reset_link(MailboxPeer& other) {
  world_.trace(name, "loses its link to {}", other.name);
  wires_[{epoch_->number, other.id}].cut = other.wires_[{epoch_->number, id}].cut = true;
}

void MailboxPeer::die(bool aborts) {
  world_.trace(name, "{}", aborts ? "aborts" : "is killed");
  state = State::killed;
  jobs_.clear();
  if (!aborts) return group_.judge.on_gone(id);
  mailbox_.fail_all({ErrorCode::outcome_unknown, "this peer aborted"});
  follow_up();
}

// The links.

void MailboxPeer::send(int rank, const FrameHeader& header) {
  transmit(rank, [header, from = rank_](MailboxPeer& to) {
    to.world_.trace(to.name, "hears from rank {}: kind {}, message {}, wave {}", from,
                    static_cast<int>(header.kind), header.call, header.wave);
    MailboxJudge::require(to.mailbox_.on_frame(from, header),
                          "message cause: {} refuses an honest frame", to.name);
    to.follow_up();
  });
}

void MailboxPeer::transmit(int rank, std::function<void(MailboxPeer&)> arrive) {
  MailboxJudge::require(rank >= 0 && rank != rank_, "delivery: {} sends to rank {}", name, rank);
  MailboxPeer& to = group_.peers[epoch_->members.at(rank).id - 1];
  Wire& wire = wires_[{epoch_->number, to.id}];
  world_.at(world_.arrival(*this, to, wire.pipe), &to,
            [&to, &wire, epoch = epoch_->number, arrive = std::move(arrive)] {
              if (wire.cut) return to.world_.count(Counter::message_frame_lost);
              to.receive_in(epoch, [&to, arrive] { arrive(to); });
            });
}

void MailboxPeer::receive_in(std::uint64_t epoch, Task arrive) {
  if (!epoch_ || epoch_->number < epoch) {
    early_.emplace(epoch, std::move(arrive));
  } else if (epoch_->number == epoch) {
    arrive();
  } else {
    world_.count(Counter::message_frame_lost);
  }
}

// The executor.

void MailboxPeer::start_transfer(Job job) {
  const std::uint64_t key = job.key;
  const bool sends = job.input != nullptr;
  // Until the job is done, its output may hold anything.
  if (job.output != nullptr) *job.output = std::byte{0xff};
  MailboxJudge::require(jobs_.emplace(key, std::move(job)).second,
                        "exactly once: {} moves one message in two jobs", name);
  if (!sends) return;
  continue_job(key, [this, key](const Job& started) {
    const auto source = bytes_of(buffers_.at(started.input)->call->data);
    if (started.output != nullptr) return on_slice(key, source);
    transmit(started.plan->partners.at(0).rank,
             [key, source](MailboxPeer& to) { to.on_slice(key, source); });
    continue_job(key, [this, key](const Job&) { mailbox_.on_done(key); });
  });
}

void MailboxPeer::on_slice(std::uint64_t key, std::span<const std::byte> bytes) {
  const auto job = jobs_.find(key);
  MailboxJudge::require(job != jobs_.end(), "delivery: {} gets data that it has no place for",
                        name);
  std::copy(bytes.begin(), bytes.end(), job->second.output);
  continue_job(key, [this, key](const Job&) { mailbox_.on_done(key); });
}

void MailboxPeer::continue_job(std::uint64_t key, std::function<void(const Job&)> task) {
  // A large message, or one on a device, is overtaken by those after it.
  const Duration delay = world_.random.up_to(world_.random.one_of({0, 1, 6}) * world_.latency);
  world_.after(delay, this, [this, key, epoch = epoch_->number, task = std::move(task)] {
    const auto job = jobs_.find(key);
    if (epoch_->number != epoch || job == jobs_.end()) return;
    task(job->second);
    follow_up();
  });
}

}  // namespace ferrule::simulator
