// The first quarter of a run is warm-up. After it the long-lived peer keeps one communicator, and
// after the first half the master keeps one process, so that a leak in either has time to show.
#include "tests/soak/supervisor.h"

#include <fmt/format.h>

#include <cstring>
#include <map>
#include <vector>

#include "tests/soak/audit.h"
#include "tests/soak/peer.h"
#include "tests/soak/process.h"

namespace ferrule::soak {
namespace {

using namespace std::chrono_literals;

enum class Fault : std::uint8_t {
  start,
  kill,
  kill_newcomer,
  short_freeze,
  close_freeze,
  long_freeze,
  leave,
  exit,
  abort,
  restart_master,
};

constexpr std::array<std::string_view, 10> fault_names{"start",
                                                       "kill",
                                                       "kill while joining",
                                                       "freeze under deadline",
                                                       "freeze around deadline",
                                                       "freeze past deadline",
                                                       "leave and rejoin",
                                                       "leave and exit",
                                                       "abort and rejoin",
                                                       "restart the master"};

/// Dealt in random order, so that a short run has every kind too.
constexpr std::array full_deck{Fault::start,        Fault::start,          Fault::start,
                               Fault::kill,         Fault::kill,           Fault::kill_newcomer,
                               Fault::short_freeze, Fault::close_freeze,   Fault::long_freeze,
                               Fault::leave,        Fault::exit,           Fault::abort,
                               Fault::abort,        Fault::restart_master, Fault::restart_master};

constexpr std::size_t min_group_size = 3;
constexpr TimePoint never = TimePoint::max();
constexpr milliseconds tick = 5ms;

/// Plans are cached, pools follow the load, and links open on first use, some with 3 streams.
constexpr Reading peer_slack{
    .memory_kib = 8 * 1024, .pools_kib = 32 * 1024, .threads = 2, .descriptors = 20};
constexpr Reading master_slack{.memory_kib = 4 * 1024, .threads = 0, .descriptors = 8};

struct Child {
  std::optional<Process> process;  ///< Empty once it has ended.
  std::uint64_t id = 0;            ///< 0 while it joins.
  std::uint64_t joined_after_step = 0;
  TimePoint heard = Clock::now();
  TimePoint thaw_at = never;
  TimePoint kill_at = never;
  /// Set from a fault until the group is known to be over it, which is not before this time.
  std::optional<TimePoint> shaken_until;
  bool may_be_evicted = false;
  bool ordered_out = false;  ///< It has yet to leave, abort or be killed as planned.
  bool exiting = false;
};

std::string describe_exit(int status) {
  if (WIFSIGNALED(status)) return fmt::format("died of {}", ::strsignal(WTERMSIG(status)));
  return fmt::format("ended with status {}", WEXITSTATUS(status));
}

class Supervisor {
 public:
  explicit Supervisor(const Settings& settings)
      : settings_(settings), timeout_(settings.peer_timeout), random_(settings.seed) {}

  /// Throws at the first thing that is wrong.
  void run() {
    start_master(0ms);
    while (children_.size() < founders) start_peer();
    run_until([&] { return audit_.steps() > 0; });

    began_ = Clock::now();
    next_fault_ = began_ + settings_.fault_interval;
    next_reset_ = next_fault_;
    run_until([&] { return has_run(4); });
    await_coverage();

    // Every peer must find its way back in, and all must be able to leave at once.
    next_fault_ = next_reset_ = never;
    run_until([&] { return master_ && steady_members() == children_.size(); });
    for (auto& [process, child] : children_) order_exit(child);
    run_until([&] { return living() == 0; });
    stop_master();
  }

  /// Says whether the resources stayed flat.
  [[nodiscard]] bool print_summary() const {
    fmt::print("faults in {:.0f} s, seed {}\n", elapsed_s(), settings_.seed);
    for (std::size_t fault = 0; fault < faults_.size(); ++fault) {
      fmt::print("  {:<24}{:>9}\n", fault_names[fault], faults_[fault]);
    }
    fmt::print("{} joins, {} of them with io_uring; {} frozen peers evicted\n", joins_,
               io_uring_joins_, evictions_);
    audit_.print();
    seen().print();
    const bool peer_is_flat = peer_trend_.report();
    return master_trend_.report() && peer_is_flat;
  }

 private:
  template <class Condition>
  void run_until(const Condition& done) {
    while (!done()) {
      const TimePoint next_tick = Clock::now() + tick;
      while (Clock::now() < next_tick) {
        if (const auto event = events_.receive(tick)) on_event(*event);
      }
      watch_master();
      for (auto& [process, child] : children_) watch_peer(process, child);
      if (Clock::now() >= next_fault_) deal_fault();
      if (Clock::now() >= next_reset_) order_reset();
    }
  }

  /// A short run, or one on a starved machine, gets some more time to see each feature at work.
  void await_coverage() {
    const TimePoint deadline = Clock::now() + settings_.hang_limit();
    const auto missing = [&] { return seen().missing(!settings_.secret.empty()); };
    run_until([&] { return missing().empty() || Clock::now() > deadline; });
    if (!missing().empty()) throw std::runtime_error("the run had no " + missing());
  }

  [[nodiscard]] Coverage seen() const {
    Coverage all = seen_by_peers_;
    all.add(audit_.seen());
    return all;
  }

  // What the peers say.

  void on_event(const Event& event) {
    if (event.kind == Event::Kind::step) audit_.add(event.id, event.step);
    // It is no sign of life, since the thread that resets links runs on in a peer that hangs.
    if (event.kind == Event::Kind::seen) return seen_by_peers_.add(event.seen);
    const auto found = children_.find(event.process);
    if (found == children_.end()) return;
    Child& child = found->second;
    child.heard = Clock::now();
    switch (event.kind) {
      case Event::Kind::joining:
        child.joined_after_step = audit_.steps();
        break;
      case Event::Kind::joined:
        child.id = event.id;
        ++joins_;
        io_uring_joins_ += event.io_uring;
        break;
      case Event::Kind::step:
        if (event.step.number <= child.joined_after_step) {
          throw std::runtime_error(process_name(event.process) + " joined a second group");
        }
        check_split(event.step);
        settle(child, event.step.began);
        break;
      case Event::Kind::reading:
        if (has_run(1)) peer_trend_.add(event.reading);
        break;
      case Event::Kind::out:
        on_out(event, child);
        break;
      case Event::Kind::seen:
        break;
    }
  }

  void on_out(const Event& event, Child& child) {
    const std::string news =
        fmt::format("{} is out: {}", process_name(event.process), event.reason.data());
    log(news);
    // When a link to a frozen member fails, the master gives up the newcomer at its other end.
    const bool turned_away = child.id == 0 && Clock::now() < newcomers_at_risk_until_;
    if (!child.may_be_evicted && !child.ordered_out && !turned_away)
      throw std::runtime_error("without a fault, " + news);
    evictions_ += child.may_be_evicted;
    child.may_be_evicted = child.ordered_out = false;
    child.id = 0;
  }

  /// A death makes a split fail with `peer_lost`. A peer can fail to join its new group only if the
  /// master was away, or if that group evicted it for a freeze.
  void check_split(const Step& step) const {
    const Outcome& outcome = step.round.outcomes[0];
    const bool join_failed =
        outcome.error == ErrorCode::timeout || outcome.error == ErrorCode::unreachable;
    if (outcome.kind != CallKind::split || !join_failed || !master_) return;
    if (step.began < std::max(master_settles_at_ + 3 * timeout_, newcomers_at_risk_until_)) return;
    throw std::runtime_error(fmt::format("step {}: without a cause, a split failed with error {}",
                                         step.number, static_cast<int>(outcome.error)));
  }

  /// Called on a step by `reporter`, which shows that it was well and the group went on.
  void settle(Child& reporter, TimePoint began) {
    if (!master_is_settled()) return;
    const auto is_due = [began](const Child& child) {
      return child.shaken_until && *child.shaken_until < began;
    };
    if (is_due(reporter) && reporter.process && !reporter.ordered_out) {
      reporter.shaken_until.reset();
      reporter.may_be_evicted = false;
    }
    std::erase_if(children_, [&](const auto& entry) {
      return !entry.second.process && is_due(entry.second) && !audit_.is_member(entry.second.id);
    });
  }

  // Processes.

  void start_master(milliseconds founding_delay) {
    const std::string address = loopback(port_.number());
    const std::string delay_s =
        fmt::format("{}", std::chrono::duration<double>(founding_delay).count());
    master_.emplace([&] {
      ::setenv("FERRULE_SECRET", settings_.secret.c_str(), 1);
      ::dup2(::open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
      bench::checked(::execl(FERRULE_COMMAND, "ferrule", "master", "--listen", address.c_str(),
                             "--founding-delay", delay_s.c_str(),
                             settings_.verbose ? nullptr : "--quiet", nullptr),
                     FERRULE_COMMAND);
    });
    master_due_ = never;
  }

  void watch_master() {
    if (Clock::now() >= master_due_) {
      start_master(3 * timeout_);
      master_settles_at_ = Clock::now() + timeout_;
    }
    if (!master_) return;
    if (const auto status = master_->status()) {
      throw std::runtime_error("the master " + describe_exit(*status));
    }
    if (has_run(2) && master_is_settled() && Clock::now() >= next_master_reading_) {
      next_master_reading_ = Clock::now() + 100ms;
      master_trend_.add(read_resources(master_->pid()));
    }
  }

  void stop_master() {
    master_->signal(SIGTERM);
    for (const TimePoint deadline = Clock::now() + settings_.hang_limit(); !master_->status();) {
      if (Clock::now() > deadline) throw std::runtime_error("the master does not stop");
      if (const auto event = events_.receive(tick)) on_event(*event);
    }
    if (*master_->status() != 0) {
      throw std::runtime_error("the master " + describe_exit(*master_->status()));
    }
  }

  std::size_t start_peer() {
    const std::size_t process = processes_++;
    children_[process].process.emplace(
        [&] { run_peer(settings_, port_.number(), process, events_); });
    return process;
  }

  void watch_peer(std::size_t process, Child& child) {
    if (!child.process) return;
    const TimePoint now = Clock::now();
    if (const auto status = child.process->status()) {
      if (*status != 0 || !child.exiting) {
        throw std::runtime_error(process_name(process) + " " + describe_exit(*status));
      }
      child.process.reset();
    } else if (now >= child.kill_at) {
      child.process.reset();
    } else if (now >= child.thaw_at) {
      child.process->signal(SIGCONT);
      child.thaw_at = never;
      child.heard = now;
    } else if (now > child.heard + settings_.hang_limit()) {
      throw std::runtime_error(fmt::format("{} hangs {}, after step {}", process_name(process),
                                           child.id == 0 ? "in join" : "in the group",
                                           audit_.steps()));
    }
  }

  static void order_exit(Child& child) {
    child.exiting = child.ordered_out = true;
    child.process->signal(exit_signal);
  }

  // Faults.

  /// A fault that cannot be done now stays in the deck, and the next tick tries again.
  void deal_fault() {
    if (deck_.empty()) deck_.assign(full_deck.begin(), full_deck.end());
    for (std::size_t left = deck_.size(); left > 0; --left) {
      std::swap(deck_[random_.below(left)], deck_[left - 1]);
      const Fault fault = deck_[left - 1];
      if (!inflict(fault)) continue;
      ++faults_[static_cast<std::size_t>(fault)];
      deck_.erase(deck_.begin() + static_cast<std::ptrdiff_t>(left - 1));
      next_fault_ = Clock::now() + random_.between(0ms, 2 * settings_.fault_interval);
      return;
    }
    if (steady_members() == children_.size()) deck_.clear();
  }

  bool inflict(Fault fault) {
    if (fault == Fault::restart_master) return kill_master();
    const bool adds = fault == Fault::start || fault == Fault::kill_newcomer;
    const bool removes = fault == Fault::kill || fault == Fault::exit;
    if ((adds && children_.size() >= max_group_size) || (removes && living() <= min_group_size) ||
        (fault != Fault::start && !can_spare_a_member())) {
      return false;
    }
    const std::size_t process = adds ? start_peer() : choose_victim(fault);
    Child& child = children_.at(process);
    log(fmt::format("{}: {}, pid {}", fault_names[static_cast<std::size_t>(fault)],
                    process_name(process), child.process->pid()));
    if (fault != Fault::start) harm(child, fault);
    return true;
  }

  void harm(Child& child, Fault fault) {
    child.shaken_until = Clock::now() + timeout_ / 4;
    switch (fault) {
      case Fault::kill:
        return child.process.reset();
      case Fault::kill_newcomer:
        child.kill_at = Clock::now() + random_.between(0ms, 40ms);
        child.ordered_out = true;
        return;
      case Fault::short_freeze:
        return freeze(child, random_.between(0ms, timeout_ / 4), false);
      case Fault::close_freeze:
        return freeze(child, random_.between(timeout_ * 3 / 4, timeout_ * 5 / 4), true);
      case Fault::long_freeze:
        return freeze(child, random_.between(timeout_ * 3 / 2, timeout_ * 2), true);
      case Fault::exit:
        return order_exit(child);
      default:
        child.ordered_out = true;
        return child.process->signal(fault == Fault::leave ? leave_signal : abort_signal);
    }
  }

  void freeze(Child& child, milliseconds duration, bool may_evict) {
    child.process->signal(SIGSTOP);
    child.thaw_at = Clock::now() + duration;
    // A peer that wakes up may get through some steps before the master's verdict reaches it.
    child.shaken_until = child.thaw_at + (may_evict ? timeout_ : 0ms);
    child.may_be_evicted = may_evict;
    if (may_evict) newcomers_at_risk_until_ = child.thaw_at + 4 * timeout_;
  }

  /// A reset excuses no eviction, so it costs no quorum, and it comes on top of the other faults.
  /// A step passes between two of them, since a link that never carries a call is broken for good.
  void order_reset() {
    if (audit_.steps() < reset_at_step_ + 2 || steady_members() == 0) return;
    const std::size_t process = choose_member(false);
    log("reset links: " + process_name(process));
    children_.at(process).process->signal(reset_signal);
    reset_at_step_ = audit_.steps();
    next_reset_ = Clock::now() + random_.between(0ms, 2 * settings_.fault_interval);
  }

  /// A successor cannot know who died before its time, so it needs a strict majority of all.
  bool kill_master() {
    if (has_run(2) || !master_is_settled() || steady_members() < min_group_size || shaken() > 1) {
      return false;
    }
    log(std::string(fault_names[static_cast<std::size_t>(Fault::restart_master)]));
    master_.reset();
    master_due_ = Clock::now() + random_.between(0ms, random_.one_in(3) ? timeout_ * 3 / 2 : 100ms);
    return true;
  }

  /// Whether a strict majority would be left, whichever of the shaken peers a master counts. Around
  /// a change of master an older and smaller epoch may count too, so then there is one victim only.
  [[nodiscard]] bool can_spare_a_member() const {
    return steady_members() > shaken() + 2 && (shaken() == 0 || master_is_settled());
  }

  std::size_t choose_victim(Fault fault) {
    const bool spares_long_lived = fault == Fault::kill || fault == Fault::exit ||
                                   (fault != Fault::short_freeze && has_run(1));
    return choose_member(spares_long_lived);
  }

  std::size_t choose_member(bool spares_long_lived) {
    std::vector<std::size_t> candidates;
    for (const auto& [process, child] : children_) {
      if (is_steady(child) && !(spares_long_lived && process == long_lived_process)) {
        candidates.push_back(process);
      }
    }
    return candidates[random_.below(candidates.size())];
  }

  // The state of the run.

  [[nodiscard]] bool is_steady(const Child& child) const {
    return !child.shaken_until && audit_.is_member(child.id);
  }

  template <class Predicate>
  [[nodiscard]] std::size_t count_children(const Predicate& counts) const {
    return std::count_if(children_.begin(), children_.end(),
                         [&](const auto& entry) { return counts(entry.second); });
  }

  [[nodiscard]] std::size_t steady_members() const {
    return count_children([&](const Child& child) { return is_steady(child); });
  }
  [[nodiscard]] std::size_t shaken() const {
    return count_children([](const Child& child) { return child.shaken_until.has_value(); });
  }
  [[nodiscard]] std::size_t living() const {
    return count_children([](const Child& child) { return child.process.has_value(); });
  }
  [[nodiscard]] bool master_is_settled() const {
    return master_ && Clock::now() >= master_settles_at_;
  }
  [[nodiscard]] bool has_run(int quarters) const {
    return Clock::now() - began_ >= settings_.duration * quarters / 4;
  }
  [[nodiscard]] double elapsed_s() const {
    return std::chrono::duration<double>(Clock::now() - began_).count();
  }

  void log(const std::string& line) const {
    if (settings_.verbose) {
      fmt::print(stderr, "ferrule-soak: {:.3f} s, step {}: {}\n", elapsed_s(), audit_.steps(),
                 line);
    }
  }

  const Settings& settings_;
  const milliseconds timeout_;
  Random random_;
  ReservedPort port_;
  bench::Pipe<Event> events_;
  TimePoint began_ = Clock::now();

  std::optional<Process> master_;
  TimePoint master_due_ = never;
  TimePoint master_settles_at_;
  TimePoint next_master_reading_;
  std::map<std::size_t, Child> children_;
  std::size_t processes_ = 0;

  std::vector<Fault> deck_;
  TimePoint next_fault_ = never;
  TimePoint next_reset_ = never;
  std::uint64_t reset_at_step_ = 0;
  TimePoint newcomers_at_risk_until_;

  Audit audit_;
  Coverage seen_by_peers_;
  std::array<std::size_t, fault_names.size()> faults_{};
  std::size_t joins_ = 0;
  std::size_t io_uring_joins_ = 0;
  std::size_t evictions_ = 0;
  Trend peer_trend_{"the long-lived peer", peer_slack};
  Trend master_trend_{"the last master", master_slack};
};

}  // namespace

bool supervise(const Settings& settings) {
  // The run's own settings say whether it has a secret.
  ::unsetenv("FERRULE_SECRET");
  ::unsetenv("FERRULE_SECRET_FILE");
  Supervisor supervisor(settings);
  std::string failure;
  try {
    supervisor.run();
  } catch (const std::runtime_error& error) {
    failure = error.what();
  }
  if (!supervisor.print_summary() && failure.empty()) failure = "resources grew";
  fmt::print("{}\n", failure.empty() ? "passed" : "FAILED: " + failure);
  return failure.empty();
}

}  // namespace ferrule::soak
