#include "tests/simulator/control_plane.h"

#include <fmt/ranges.h>

#include <utility>

#include "tests/simulator/follower_trace.h"

namespace ferrule::simulator {
namespace {

/// Long enough for the members of a group to find a successor, as `ferrule master` allows.
constexpr auto founding_delay =
    std::chrono::duration_cast<std::chrono::milliseconds>(2 * peer_timeout);

std::string describe(const Epoch& epoch) {
  std::string text = fmt::format("epoch {} ({:04x}, after {:04x}) from call #{}:", epoch.number,
                                 epoch.id >> 48, epoch.parent >> 48, epoch.first_call);
  for (const Member& member :
       std::span(epoch.members).first(std::min<std::size_t>(16, epoch.members.size()))) {
    text += fmt::format(" {}{}", member.name, member.newcomer ? "*" : "");
  }
  for (const auto& [dialler, listener, relay, through_master] : epoch.bypasses) {
    text += fmt::format("; p{} dials p{}{}", dialler, listener,
                        through_master ? " through the master"
                        : relay != 0   ? fmt::format(" through p{}", relay)
                                       : "");
  }
  if (!epoch.impasse.reason.empty()) text += "; " + epoch.impasse.reason;
  for (const FailedCall& failed : epoch.failed_calls)
    text += fmt::format("; #{}: {}", failed.call, failed.reason);
  return text;
}

/// Empty for the messages that come all the time.
std::string describe(const Message& message) {
  constexpr std::string_view causes[] = {"asked",   "link_failed", "mismatch",
                                         "timeout", "admit",       "leave"};
  if (const auto* attach = std::get_if<Attach>(&message)) {
    return fmt::format("attach {}{} {}", attach->attempt, attach->confirmed ? " confirmed" : "",
                       attach->epoch ? describe(*attach->epoch) : "as a newcomer");
  }
  if (const auto* said = std::get_if<EpochReport>(&message)) {
    return fmt::format("report on {:04x}: {} {}, held {}, made {}, {} kept", said->epoch >> 48,
                       causes[static_cast<std::size_t>(said->cause)], said->subject, said->held,
                       said->made, said->results.size());
  }
  if (const auto* verdict = std::get_if<Verdict>(&message)) return describe(*verdict->epoch);
  if (const auto* dismissal = std::get_if<Dismissal>(&message)) return dismissal->reason;
  if (std::holds_alternative<Inquiry>(message)) return "inquiry";
  if (const auto* findings = std::get_if<Findings>(&message)) {
    return fmt::format("the checks of the ranks [{}] pass", fmt::join(findings->passed, " "));
  }
  if (const auto* trial = std::get_if<TrialDial>(&message)) {
    return fmt::format("trial {:04x}: dial {}", trial->id & 0xFFFF, trial->target.name);
  }
  if (const auto* result = std::get_if<TrialResult>(&message)) {
    return fmt::format("trial {:04x} {}", result->id & 0xFFFF,
                       result->round_trip_us != 0 ? "passes" : "fails");
  }
  if (const auto* knock = std::get_if<Knock>(&message)) {
    return fmt::format("knock in {:04x}, rank {}, ticket {}", knock->epoch >> 48, knock->rank,
                       knock->ticket);
  }
  if (const auto* follow = std::get_if<Follow>(&message)) return text_of(*follow);
  if (const auto* bulletin = std::get_if<Bulletin>(&message)) return text_of(*bulletin);
  if (const auto* summons = std::get_if<Summons>(&message)) return text_of(*summons);
  if (std::holds_alternative<Freeze>(message)) return "freeze";
  return std::holds_alternative<Detach>(message) ? "detach" : "";
}

void trace(const World& world, const Process& at, std::string_view way, const Process& other,
           const Message& message) {
  if (!world.tracing()) return;
  const std::string text = describe(message);
  if (!text.empty()) world.trace(at.name, "{} {}: {}", way, other.name, text);
}

}  // namespace

MasterProcess::MasterProcess(World& world, Judge& judge, Process identity)
    : Process(std::move(identity)),
      world_(world),
      judge_(judge),
      coordinator_(*this,
                   {.founding_delay = world.now() == TimePoint{} ? 0ms : founding_delay,
                    .relay = world.master_relays},
                   world.random.next(), world.now()),
      alarm_(world, *this, [this] { advance(); }) {
  on_timer = [this] { advance(); };
}

void MasterProcess::die(State how) {
  while (how == State::killed && !connections_.empty()) close(connections_.begin()->first);
  state = how;
}

void MasterProcess::accept(const ConnectionPtr& connection) {
  connection->id = ++last_connection_;
  connections_[connection->id] = connection;
  Line& line = *connection->line;
  world_.at(world_.arrival(*this, line.process, connection->down), &line.process,
            [connection] { connection->line->on_hello(connection); });
}

void MasterProcess::receive(Connection& connection, Message message) {
  if (!connections_.contains(connection.id)) return;
  trace(world_, *this, "from", connection.line->process, message);
  connection.heard = world_.now();
  presumed_dead_.erase(connection.peer);
  coordinator_.on_message(connection.id, std::move(message), world_.now());
  advance_soon();
}

void MasterProcess::on_closed(const Connection& connection) {
  if (!connections_.contains(connection.id)) return;
  world_.trace(name, "from {}: the end of the connection", connection.line->process.name);
  if (connection.lost_from != never && world_.now() - connection.heard < peer_timeout / 2) {
    presumed_dead_.insert(connection.peer);
  }
  coordinator_.on_closed(connection.id, world_.now());
  connections_.erase(connection.id);
  advance_soon();
}

/// The reactor takes all the input that is ready before it advances.
void MasterProcess::advance_soon() {
  alarm_.fire_by(world_.now() + (connections_.size() > 16 ? 5ms : 10us));
}

void MasterProcess::advance() {
  TimePoint next = coordinator_.advance(world_.now());
  while (!passed_trials_.empty()) {
    for (const auto& [connection, result] : std::exchange(passed_trials_, {})) {
      coordinator_.on_message(connection, result, world_.now());
    }
    next = coordinator_.advance(world_.now());
  }
  alarm_.fire_by(next);
  if (issued_.empty() || !running()) return;
  coordinator_.on_message(++last_connection_, StatusRequest{}, world_.now());
  for (const EpochPtr& epoch : std::exchange(issued_, {})) judge_.check_reasons(*epoch, status_);
}

void MasterProcess::send(ConnectionId id, const Message& message) {
  if (!running()) return;
  if (const auto* status = std::get_if<Status>(&message)) return void(status_ = *status);
  if (const auto* trial = std::get_if<TrialDial>(&message); trial && world_.places.empty()) {
    return passed_trials_.push_back({id, {.id = trial->id, .round_trip_us = 100}});
  }
  const ConnectionPtr connection = connections_.at(id);
  Line& line = *connection->line;
  trace(world_, *this, "to", line.process, message);
  world_.at(world_.arrival(*this, line.process, connection->down), &line.process,
            [connection, message] { connection->line->receive(connection, message); });
  if (const auto* verdict = std::get_if<Verdict>(&message)) {
    if (judge_.on_verdict(*this, verdict->epoch, presumed_dead_)) {
      issued_.push_back(verdict->epoch);
    }
    world_.on_moment(Moment::verdict, *this);
  }
}

void MasterProcess::close(ConnectionId id) {
  const auto entry = connections_.extract(id);
  if (!entry || !running()) return;
  const ConnectionPtr& connection = entry.mapped();
  Process& peer = connection->line->process;
  world_.at(world_.arrival(*this, peer, connection->down), &peer,
            [connection] { connection->line->on_closed(connection, "it closed the connection"); });
}

void Line::connect() {
  disconnect();
  connect(callbacks_.resolve());
}

/// The old path is dead, so the master hears nothing of the old connection's end.
bool Line::fail_over() {
  if (!std::exchange(open_, false)) return false;
  connection_->lost_from = world_.now();
  connect(*connection_->master);
  return true;
}

void Line::connect(MasterProcess& master) {
  const auto connection = std::make_shared<Connection>(Connection{this, &master, 0, peer_});
  connection_ = connection;
  const TimePoint arrival = world_.arrival(process, master, connection->up);
  if (master.state == Process::State::killed) {
    return world_.at(arrival, &process, [this, connection] { on_closed(connection, "refused"); });
  }
  world_.at(arrival, &master, [connection] { connection->master->accept(connection); });
  world_.after(peer_timeout, &process, [this, connection] {
    if (!open_ && connection == connection_) {
      tell_master_of_the_end(connection);
      on_closed(connection, "no master answered");
    }
  });
}

void Line::disconnect() {
  const ConnectionPtr connection = std::exchange(connection_, nullptr);
  open_ = false;
  if (!connection || process.state == Process::State::vanished) return;
  // A closed socket's kernel may give up on what it could not deliver, and later only reset.
  if (world_.blocked_until(process, *connection->master, false) > world_.now() &&
      world_.random.percent(50)) {
    connection->lost_from = world_.now();
  }
  tell_master_of_the_end(connection);
}

void Line::tell_master_of_the_end(const ConnectionPtr& connection) {
  world_.at(world_.arrival(process, *connection->master, connection->up), connection->master,
            [connection] { connection->master->on_closed(*connection); });
}

void Line::send(Message message) {
  if (!open_) return;
  if (auto* report = std::get_if<EpochReport>(&message)) {
    if (world_.sabotage == Sabotage::strip_kept) report->results.clear();
  }
  if (world_.sabotage == Sabotage::drop_detach && std::holds_alternative<Detach>(message)) return;
  const TimePoint arrival = world_.arrival(process, *connection_->master, connection_->up);
  world_.at(arrival, connection_->master,
            [connection = connection_, arrival, message = std::move(message)]() mutable {
              if (arrival > connection->lost_from) return;
              connection->master->receive(*connection, std::move(message));
            });
}

bool Line::reset(bool both_ends) {
  if (!open_) return false;
  connection_->lost_from = world_.now();
  if (both_ends) tell_master_of_the_end(connection_);
  world_.after({}, &process, [this, connection = connection_] { on_closed(connection, "reset"); });
  return true;
}

void Line::on_hello(const ConnectionPtr& connection) {
  if (connection != connection_) return;
  open_ = true;
  callbacks_.on_open();
}

void Line::receive(const ConnectionPtr& connection, const Message& message) {
  if (connection == connection_) callbacks_.on_message(message);
}

void Line::on_closed(const ConnectionPtr& connection, const char* cause) {
  if (connection != connection_) return;
  connection_.reset();
  open_ = false;
  callbacks_.on_closed({ErrorCode::unreachable, cause});
}

}  // namespace ferrule::simulator
