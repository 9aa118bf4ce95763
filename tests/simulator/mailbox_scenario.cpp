// One seed as sends and receives: a burst of calls and faults, a calm in which all that can match
// must do so, and then the deadline of the calls that are left. The master is a model.
#include <algorithm>

#include "tests/simulator/mailbox_peer.h"
#include "tests/simulator/scenario.h"

namespace ferrule::simulator {
namespace {

class MailboxScenario {
 public:
  explicit MailboxScenario(World& world) : world_(world), random_(world.random) {
    world_.latency = 1ms;
  }

  void run() {
    for (int founders = random_.one_of({1, 2, 2, 2, 3, 3, 4}); founders > 0; --founders) add_peer();
    issue_verdict();
    const Duration burst = random_.one_of({10, 30, 60}) * world_.latency;
    const std::size_t hasty_percent = random_.one_of({0, 20, 60});
    for (std::size_t calls = 4 + random_.below(36); calls > 0; --calls) {
      const bool hasty = random_.percent(hasty_percent);
      world_.after(random_.up_to(burst), nullptr, [this, hasty] { make_call(hasty); });
    }
    for (std::size_t faults = random_.below(6); faults > 0; --faults) {
      world_.after(random_.up_to(burst), nullptr, [this] { inject_fault(); });
    }
    run_until(last_deadline - 1s);
    judge_.check_calm();
    run_until(last_deadline + 1s);
    judge_.check_all_ended();
    for (const MailboxPeer& peer : peers_) {
      MailboxJudge::require(!peer.running() || !peer.busy(),
                            "message progress: {} could never close", peer.name);
    }
  }

 private:
  static constexpr TimePoint last_deadline{2s};
  /// Above the longest that a request, the master and a verdict take together.
  static constexpr Duration epoch_change = 20ms;

  void run_until(TimePoint time) {
    bool reached = false;
    world_.at(time, nullptr, [&] { reached = true; });
    while (!reached) {
      world_.run_next_event();
      MailboxJudge::require(world_.events < 100'000, "message progress: events never stop coming");
    }
  }

  void add_peer() { peers_.emplace_back(group_, peers_.size() + 1); }

  /// Null if the one that is drawn is not in the group.
  MailboxPeer* draw_peer() {
    MailboxPeer& peer = peers_[random_.below(peers_.size())];
    return peer.running() && peer.joined() ? &peer : nullptr;
  }

  void make_call(bool hasty) {
    MailboxPeer* peer = draw_peer();
    if (peer == nullptr) return;
    const TimePoint soon = world_.now() + random_.up_to(12 * world_.latency);
    peer->call(random_.percent(50), hasty ? soon : last_deadline);
  }

  void inject_fault() {
    MailboxPeer* peer = draw_peer();
    MailboxPeer* other = draw_peer();
    const std::size_t kind = random_.below(5);
    if (kind == 0) {
      add_peer();
      world_.count(Counter::message_fault_join);
    } else if (kind == 1 && peer != nullptr) {
      peer->die(random_.percent(50));
      world_.count(Counter::message_fault_death);
    } else if (peer != nullptr && other != nullptr && peer != other) {
      peer->reset_link(*other);
      world_.count(Counter::message_fault_link_reset);
    }
    end_epoch();
  }

  void end_epoch() {
    if (std::exchange(verdict_due_, true)) return;
    world_.after(random_.up_to(6 * world_.latency), nullptr, [this] { issue_verdict(); });
  }

  void issue_verdict() {
    verdict_due_ = false;
    std::vector<Member> members;
    for (const MailboxPeer& peer : peers_) {
      if (peer.running()) members.push_back({.id = peer.id, .name = peer.name});
    }
    if (!std::ranges::equal(members, epoch_.members, {}, &Member::id, &Member::id)) {
      epoch_.change = fmt::format("the members changed for time {}", ++epoch_.roster);
    }
    epoch_.members = std::move(members);
    ++epoch_.number;
    const auto epoch = std::make_shared<const Epoch>(epoch_);
    for (MailboxPeer& peer : peers_) {
      world_.at(world_.arrival(master_, peer, peer.verdicts), &peer,
                [&peer, epoch] { peer.adopt(epoch); });
    }
  }

  World& world_;
  Random& random_;
  MailboxJudge judge_{world_, epoch_change};
  std::deque<MailboxPeer> peers_;
  MailboxGroup group_{world_, judge_, [this] { end_epoch(); }, peers_};
  Process master_;
  Epoch epoch_;
  bool verdict_due_ = false;
};

}  // namespace

Report simulate_messages(std::uint64_t seed, const Settings& settings) {
  World world(~seed, settings.tracing, Sabotage::none);
  return report_on(world, [&] { MailboxScenario(world).run(); });
}

}  // namespace ferrule::simulator
