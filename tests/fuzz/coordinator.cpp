// Messages, closed connections and time into the master's coordinator. Each message starts as what
// an honest peer might say next, so that groups form and epochs end, and is then changed at will.
#include "master/core/coordinator.h"

#include <array>
#include <map>

#include "tests/fuzz/messages.h"

namespace ferrule::fuzz {
namespace {

using namespace std::chrono_literals;

class Harness final : CoordinatorIo {
 public:
  explicit Harness(Input& input) : input_(input) { restart(); }

  void run() {
    while (!input_.empty()) {
      const std::size_t choice = input_.raw(1);
      act(choice / peers_.size() % 17, choice % peers_.size());
    }
    check_that_all_is_forgotten();
  }

  /// No input is long enough to show that groups which nobody attends cannot pile up.
  void flood() {
    for (PeerId id = 1; id <= max_peers + 1; ++id) {
      const Epoch epoch{.lineage = id, .id = id, .members = {member_with(id)}};
      const ConnectionId connection = open(0);
      coordinator_->on_message(
          connection, Attach{.self = member_with(id), .epoch = std::make_shared<Epoch>(epoch)},
          now_);
      if (open_.contains(connection)) coordinator_->on_message(connection, Detach{}, now_);
    }
    advance();
    coordinator_->on_message(open(0), StatusRequest{}, now_);
    FERRULE_ASSERT(status_ && status_->peers.size() <= max_peers);
  }

 private:
  struct Peer {
    ConnectionId connection = 0;
    std::uint64_t attempt = 0;
    EpochPtr epoch;
    std::vector<std::uint64_t> trials;
    Follow follow;
    Edition told;
  };

  void act(std::size_t action, std::size_t index) {
    Peer& peer = peers_[index];
    const EpochId epoch = peer.epoch ? peer.epoch->id : 0;
    switch (action) {
      case 0:
      case 1:
        return attach(index);
      case 2:
        return say(peer, Heartbeat{epoch, "barrier #1"});
      case 3:
        for (Peer& each : peers_) deliver(each, Heartbeat{each.epoch ? each.epoch->id : 0, ""});
        return;
      case 4:
      case 5:
        return say(peer, report_of(peer, static_cast<EpochReport::Cause>(input_.below(6))));
      case 6:
        for (Peer& each : peers_) {
          if (each.epoch) deliver(each, report_of(each, EpochReport::Cause::asked));
        }
        return;
      case 7:
        if (!open_.contains(peer.connection)) peer.connection = open(index);
        return say(peer, any_message(input_));
      case 8:
        return hang_up(peer.connection);
      case 9:
        return pass(input_.below(16) * 100ms);
      case 10:
        peer.epoch = peers_[input_.below(peers_.size())].epoch;
        return;
      case 11:
        return restart();
      case 12:
        return answer_trials();
      case 13:
      case 14:
        return follow(index);
      case 15:
        follow(index);
        return say(peer, Summons{{1 + input_.below(peers_.size())}});
      default:
        return say(peer, Knock{epoch, static_cast<std::uint32_t>(input_.below(peers_.size()))});
    }
  }

  void answer_trials() {
    constexpr std::array<std::uint64_t, 3> round_trips_us{100, 0, 50'000};
    for (Peer& peer : peers_) {
      for (const std::uint64_t id : std::exchange(peer.trials, {})) {
        say(peer, TrialResult{id, round_trips_us.at(input_.below(round_trips_us.size()))});
      }
    }
  }

  void attach(std::size_t index) {
    Peer& peer = peers_[index];
    peer.connection = open(index);
    Member self = member_with(index + 1);
    self.host = index % hosts_;
    say(peer, Attach{.self = self,
                     .min_peers = input_.below(4),
                     .attempt = ++peer.attempt,
                     .epoch = peer.epoch});
  }

  void follow(std::size_t index) {
    Peer& peer = peers_[index];
    Follow& follow = peer.follow;
    if (follow.self.id == 0 || !open_.contains(peer.connection)) {
      peer.connection = open(index);
      follow = follow_with(index + 1);
      follow.shards = static_cast<std::uint32_t>(input_.below(3));
      follow.shard = follow.shards > 1 ? index % 2 : 0;
    }
    if (input_.flag()) follow.held = peer.told;
    if (follow.shards != 0) {
      follow.offers.assign(1, {input_.below(3), 1 + input_.below(3), ++follow.serial});
    }
    say(peer, follow);
  }

  EpochReport report_of(const Peer& peer, EpochReport::Cause cause) {
    const std::uint64_t first = peer.epoch ? peer.epoch->first_call : 0;
    const std::size_t shape = input_.raw(1);
    EpochReport report{
        .epoch = peer.epoch ? peer.epoch->id : 0,
        .cause = cause,
        .subject = (cause == EpochReport::Cause::link_failed ? 0 : first) + shape % 4,
        .held = first + shape / 4 % 2,
        .made = first + shape / 8 % 4};
    if (shape >= 64) report.started.push_back({first, shape / 32, "called barrier"});
    if (shape % 64 >= 32) report.results.push_back({first, "result"});
    if (shape % 3 == 0)
      report.progress.push_back({first, {{shape % 5, 1 + shape % 7}, {16, shape + 1}}});
    return report;
  }

  ConnectionId open(std::size_t index) {
    open_[++last_connection_] = index;
    return last_connection_;
  }

  void say(const Peer& peer, Message message) {
    if (auto received = as_received(input_, std::move(message))) {
      deliver(peer, std::move(*received));
    } else {
      hang_up(peer.connection);
    }
  }

  void deliver(const Peer& peer, Message message) {
    if (!open_.contains(peer.connection)) return;
    coordinator_->on_message(peer.connection, std::move(message), now_);
    // The server advances after each read, which can hold several messages.
    if (!input_.rarely()) advance();
  }

  void hang_up(ConnectionId connection) {
    if (!open_.contains(connection)) return;
    coordinator_->on_closed(connection, now_);
    open_.erase(connection);
    advance();
  }

  void advance() {
    due_ = coordinator_->advance(now_);
    // A time that is not ahead would make the server spin.
    FERRULE_ASSERT(due_ > now_);
  }

  void pass(Duration time) {
    const TimePoint end = now_ + time;
    for (advance(); due_ <= end; advance()) now_ = due_;
    now_ = end;
  }

  void restart() {
    open_.clear();
    coordinator_.emplace(static_cast<CoordinatorIo&>(*this),
                         MasterOptions{.founding_delay = input_.below(2) * 500ms,
                                       .allow_minority = input_.rarely(),
                                       .relay = input_.rarely()},
                         last_connection_, now_);
  }

  /// Whatever was said, the master holds no group or peer for longer than the longest timeout.
  void check_that_all_is_forgotten() {
    while (!open_.empty()) hang_up(open_.begin()->first);
    pass(max_peer_timeout);
    status_.reset();
    coordinator_->on_message(open(0), StatusRequest{}, now_);
    FERRULE_ASSERT(status_ && status_->peers.empty() && coordinator_->followers() == 0);
  }

  void send(ConnectionId connection, const Message& message) override {
    // The server has no stream for a closed connection.
    FERRULE_ASSERT(open_.contains(connection));
    if (const auto* status = std::get_if<Status>(&message)) status_ = *status;
    if (std::holds_alternative<Dismissal>(message)) peers_[open_[connection]].epoch.reset();
    if (const auto* trial = std::get_if<TrialDial>(&message)) {
      peers_[open_[connection]].trials.push_back(trial->id);
    }
    if (const auto* bulletin = std::get_if<Bulletin>(&message)) {
      FERRULE_ASSERT(through_codec(message).has_value());
      peers_[open_[connection]].told = bulletin->edition;
    }
    if (const auto* verdict = std::get_if<Verdict>(&message)) {
      // No peer may be able to make the master send what the others refuse.
      FERRULE_ASSERT(through_codec(message).has_value());
      peers_[open_[connection]].epoch = verdict->epoch;
      input_.remember(verdict->epoch->lineage);
      input_.remember(verdict->epoch->id);
    }
  }

  void close(ConnectionId connection) override { open_.erase(connection); }

  Input& input_;
  std::size_t hosts_ = 1 + input_.below(5);
  TimePoint now_{1h};
  TimePoint due_ = never;
  std::optional<Coordinator> coordinator_;
  std::array<Peer, 5> peers_;
  ConnectionId last_connection_ = 0;
  std::map<ConnectionId, std::size_t> open_;
  std::optional<Status> status_;
};

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  ferrule::fuzz::Input input(nullptr, 0);
  ferrule::fuzz::Harness(input).flood();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ferrule::fuzz::Input input(data, size);
  ferrule::fuzz::Harness(input).run();
  return 0;
}
