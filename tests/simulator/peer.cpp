#include "tests/simulator/peer.h"

#include <bit>

namespace ferrule::simulator {
namespace {

using Cause = EpochReport::Cause;

constexpr auto timeout_ms = static_cast<std::uint32_t>(peer_timeout / 1ms);

}  // namespace

PeerProcess::PeerProcess(World& world, Judge& judge, Fabric& fabric, std::size_t host,
                         PeerOptions options)
    : Process{fmt::format("p{}", fabric.peers.size()), host},
      dossier(judge.enrol(*this)),
      line(world, *this, dossier.id,
           {std::move(options.resolve_master),
            [this] {
              membership_.on_master_open(self_, world_.now());
              follow_up();
            },
            [this](const Message& message) {
              judge_.on_master_message(dossier, message);
              membership_.on_master_message(message, world_.now());
              if (const auto* inquiry = std::get_if<Inquiry>(&message)) on_inquiry(*inquiry);
              if (const auto* trial = std::get_if<TrialDial>(&message)) on_trial(*trial);
              if (const auto* knock = std::get_if<Knock>(&message)) links.on_knock(*knock);
              follow_up();
            },
            [this](const Error& cause) {
              membership_.on_master_closed(cause, world_.now());
              follow_up();
            }}),
      links(world, fabric, *this,
            {[this](int rank, const FrameHeader& header, std::uint64_t payload) {
               on_frame(rank, header, payload);
             },
             [this](int rank, const char* cause) {
               report({}, [this, rank, cause] { ledger_.freeze(Cause::link_failed, rank, cause); });
             },
             [this](const Knock& knock) { line.send(knock); }}),
      trainer(world, *this, *this, options.program),
      world_(world),
      judge_(judge),
      self_{.id = dossier.id,
            .name = name,
            .address = name,
            .host = mix(options.machine, options.in_container ? host : 0),
            .timeout_ms = timeout_ms,
            .machine = options.machine},
      data_(world, links,
            {[this](std::uint64_t call) {
               report(world_.random.up_to(world_.latency), [this, call] {
                 data_.call(call).held = true;
                 ledger_.on_held(call, world_.now());
               });
             },
             [this](std::uint64_t call) {
               report({}, [this, call] { ledger_.freeze(Cause::mismatch, call, {}); });
             }}),
      membership_(
          *this, ledger_,
          {.request = {.self = self_, .group = options.group, .min_peers = options.min_peers},
           .master = "master",
           .connect_timeout = 2 * peer_timeout,
           .join_timeout = join_timeout,
           .master_timeout = master_timeout}),
      alarm_(world, *this, [this] { on_timer(); }),
      link_alarm_(world, *this, [this] { check_links(); }) {
  on_timer = [this] {
    membership_.tick(world_.now());
    follow_up();
  };
  world_.trace(name, "starts on host {}, for group {}", host, options.group);
  membership_.join(world_.now());
  trainer.join();
}

template <class Function>
void PeerProcess::report(Duration delay, Function task) {
  world_.after(delay, this, [this, task, epoch = epoch_->id] {
    if (!epoch_ || epoch_->id != epoch) return;
    task();
    follow_up();
  });
}

void PeerProcess::follow_up() {
  membership_.follow_up(world_.now());
  dossier.attached = membership_.attached();
  alarm_.fire_by(membership_.next_tick());
  if (epoch_ && ledger_.busy()) schedule_link_check();
}

void PeerProcess::schedule_link_check() {
  link_alarm_.fire_by(world_.now() + peer_timeout / Links::checks_per_timeout);
}

void PeerProcess::check_links() {
  if (!epoch_ || !(ledger_.busy() || links.has_unproven_link())) return;
  links.check_alive();
  schedule_link_check();
}

void PeerProcess::on_inquiry(const Inquiry& inquiry) {
  if (!epoch_ || epoch_->id != inquiry.epoch) return;
  const auto [findings, delay] = links.check(inquiry);
  report(delay, [this, findings = findings] { line.send(findings); });
}

void PeerProcess::on_trial(const TrialDial& trial) {
  const auto [result, delay] = links.try_dial(trial);
  world_.after(delay, this, [this, result = result] { line.send(result); });
}

bool PeerProcess::change_address() {
  if (!line.fail_over()) return false;
  self_.address += "'";
  return true;
}

void PeerProcess::on_frame(int rank, const FrameHeader& header, std::uint64_t payload) {
  if (header.kind == FrameKind::slice) {
    data_.on_slice(rank, header, payload);
  } else {
    ledger_.on_frame(rank, header, world_.now());
    follow_up();
  }
  world_.on_moment(Moment::frame, *this);
}

void PeerProcess::die(State how) {
  judge_.on_death(dossier, how == State::killed);
  state = how;
  line.disconnect();
  links.close();
}

// From the application.

void PeerProcess::submit(const std::shared_ptr<ModelCall>& call) {
  call->on_start = [this](ModelCall& due) { start(due); };
  call->on_finish = [this](ModelCall& finished) {
    judge_.on_finish(dossier, finished, membership_.out());
    trainer.wake();
    world_.on_moment(Moment::commit, *this);
  };
  judge_.on_submit(dossier, call);
  ledger_.submit(call, world_.now());
  follow_up();
}

void PeerProcess::leave() {
  trainer.stop();
  dossier.leaving = true;
  membership_.leave(world_.now());
  follow_up();
}

void PeerProcess::abort() {
  if (membership_.out()) return;
  dossier.aborted = true;
  membership_.expel({ErrorCode::outcome_unknown, "this peer aborted"});
}

// From the state machines.

void PeerProcess::start(ModelCall& call) {
  if (call.arguments.collective == Collective::poll) {
    call.input = call.buffer =
        std::uint64_t{!membership_.attached()} << 32 | membership_.last_reply().waiting;
  }
  judge_.on_start(dossier, call);
  if (call.resumption) call.resumption->begin_attempt(call.words.size(), epoch_);
  data_.start(call, *epoch_, rank_);
  if (call.resumption && !call.resumption->kept().empty()) world_.on_moment(Moment::repair, *this);
  if (world_.sabotage == Sabotage::forge_votes && !call.early()) forge_votes(call);
}

void PeerProcess::forge_votes(const ModelCall& call) {
  const std::uint32_t rounds = std::bit_width(epoch_->members.size() - 1);
  for (std::uint32_t round = 0; round < rounds; ++round) {
    const FrameHeader vote{
        .kind = FrameKind::vote, .call = call.number, .digest = call.digest, .wave = round};
    report({}, [this, vote] { on_frame(rank_, vote, 0); });
  }
}

void PeerProcess::send_master(const Message& message) {
  judge_.on_peer_message(dossier, message);
  line.send(message);
  if (std::holds_alternative<EpochReport>(message)) world_.on_moment(Moment::report, *this);
  if (std::holds_alternative<Attach>(message)) world_.on_moment(Moment::attach, *this);
}

void PeerProcess::end_epoch(std::uint64_t first_failed, const Epoch* /*next*/) {
  epoch_.reset();
  links.end_epoch();
  data_.roll_back(first_failed);
}

void PeerProcess::begin_epoch(const EpochPtr& epoch, int rank) {
  const bool admitted = dossier.epoch == nullptr && epoch->number > 1;
  epoch_ = epoch;
  rank_ = rank;
  judge_.on_adopt(dossier, *epoch);
  links.begin_epoch(epoch, rank);
  world_.on_moment(admitted ? Moment::admission : Moment::adoption, *this);
}

void PeerProcess::on_out(const Error& error) {
  links.close();
  trainer.stop();
  judge_.on_out(dossier, error);
}

}  // namespace ferrule::simulator
