#include "tests/soak/peer.h"

#include <ferrule/communicator.h>
#include <fmt/format.h>
#include <malloc.h>

#include <deque>
#include <thread>

#include "tests/soak/model.h"
#include "tests/soak/orders.h"
#include "tests/soak/reset.h"
#include "tests/soak/traffic.h"

namespace ferrule::soak {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t steps_per_split = 24;
/// This step is always a split, so that even a short run has one.
constexpr std::uint64_t early_split_step = 4;
constexpr std::size_t steps_per_sync = 12;
constexpr std::size_t colors = 2;
/// The founder whose links are encrypted bundles at first, so that even a short run has some.
constexpr std::size_t striping_process = 1;
/// The founder that is in another site at first, likewise.
constexpr std::size_t remote_process = 2;

/// Passes on an error with one of those codes, and fails the process on any other.
Error expected(const Error& error, std::initializer_list<ErrorCode> codes) {
  if (std::find(codes.begin(), codes.end(), error.code) != codes.end()) return error;
  fail(fmt::format("unexpected error {}: {}", static_cast<int>(error.code), error.message));
}

Error left() { return {ErrorCode::closed, "it left"}; }

class Worker {
 public:
  Worker(const Settings& settings, std::uint16_t master_port, std::size_t process,
         const bench::Pipe<Event>& events)
      : settings_(settings),
        master_port_(master_port),
        process_(process),
        events_(events),
        random_(settings.seed, ~process),
        reset_random_(random_.next()),
        orders_([this] { reset(); }) {}

  void run() {
    const Reading before = read_resources(::getpid());
    if (process_ == long_lived_process && !settings_.secret.empty()) check_secret_is_needed();
    for (bool founds = process_ < founders; !orders_.exit; founds = false) {
      send({.kind = Event::Kind::joining});
      const Error cause = take_part(join_options(founds));
      Event out{.kind = Event::Kind::out};
      cause.message.copy(out.reason.data(), out.reason.size() - 1);
      send(out);
      check_released(before);
    }
  }

 private:
  JoinOptions join_options(bool founds) {
    JoinOptions options{.master = loopback(master_port_),
                        .min_peers = founds ? founders : 1,
                        .name = process_name(process_),
                        .connect_timeout = 3 * settings_.peer_timeout,
                        .peer_timeout = settings_.peer_timeout,
                        .master_timeout = settings_.master_timeout(),
                        .port = 0,
                        .secret = settings_.secret,
                        .reactors = 2,
                        .debug = settings_.verbose};
    if (process_ == long_lived_process) return options;
    if (process_ == striping_process && founds) {
      options.transport = Transport::tcp;
      options.streams = 3;
      return options;
    }
    if ((process_ == remote_process && founds) || random_.one_in(4)) {
      options.site = random_.one_in(3) ? "west" : "east";
      // With a fixed topology, sites count as distant even on loopback.
      if (founds || random_.one_in(2)) options.topology = TopologyMode::fixed;
    }
    if (random_.one_in(2)) options.engine = Engine::epoll;
    if (random_.one_in(2)) options.transport = Transport::tcp;
    if (random_.one_in(3)) options.zero_copy = ZeroCopy::always;
    // Only a single stream in the clear uses io_uring's transfers, so such links stay common.
    options.encrypt = random_.one_in(3);
    if (random_.one_in(4)) options.streams = 2 + random_.below(2);
    options.checksums = random_.one_in(8);
    // One member with a single reactor keeps the whole group to one, so that case is the rarer.
    options.reactors = !founds && random_.one_in(6) ? 1 : 2 + random_.below(2);
    return options;
  }

  void check_secret_is_needed() {
    JoinOptions options = join_options(false);
    options.secret.clear();
    const auto joined = Communicator::join(options);
    if (joined) fail("it joined without the secret");
    expected(joined.error(), {ErrorCode::protocol});
  }

  /// On the thread of the orders, so it leaves the rest of this object alone.
  void reset() {
    Event event{.kind = Event::Kind::seen, .process = process_};
    event.seen.note(Feature::link_reset, reset_links(master_port_, reset_random_));
    events_.send(event);
  }

  /// Returns why the peer is out.
  Error take_part(const JoinOptions& options) {
    auto joined = Communicator::join(options);
    if (!joined) return expected(joined.error(), {ErrorCode::outcome_unknown});
    Communicator& group = *joined;
    const Orders::Target target(orders_, group);
    id_ = (*group.members())[group.rank()].id;
    send({.kind = Event::Kind::joined, .io_uring = group.statistics().engine == Engine::io_uring});
    for (std::uint64_t last = 0;;) {
      Step step{.began = Clock::now()};
      if (auto agreed = agree(group, last, step); !agreed) return agreed.error();
      if (auto done = run_step(group, step); !done) return done.error();
      send({.kind = Event::Kind::step, .step = step});
      last = step.number;
      report_resources(group);
      report_traffic(group, options.encrypt && !options.secret.empty());
      if (random_.one_in(2) && orders_.leave.exchange(false)) return left();
      const auto admitted = group.admit_peers();
      if (!admitted) return expected(admitted.error(), {ErrorCode::outcome_unknown});
    }
  }

  /// Tells newcomers, whose `last` is 0, the number of the step, and gives all the same members.
  static Result<void> agree(Communicator& group, std::uint64_t last, Step& step) {
    std::uint64_t highest = last;
    const auto report =
        group.all_reduce(borrow_mut(&highest, 1), Op::max, {.on_peer_loss = OnPeerLoss::retry})
            .wait();
    if (!report) return expected(report.error(), {ErrorCode::outcome_unknown});
    if (last != 0 && highest != last) fail(fmt::format("step {} follows {}", highest + 1, last));
    step.number = highest + 1;
    for (std::size_t rank = 0; rank < report->peers(); ++rank) {
      step.members.at(rank) = (*report->contributors)[rank].id;
    }
    return {};
  }

  Result<void> run_step(Communicator& group, Step& step) {
    Random random(settings_.seed, step.number);
    if (random.one_in(steps_per_split) || step.number == early_split_step) {
      return run_split(group, random, step);
    }
    if (random.one_in(steps_per_sync)) {
      Error error;
      const auto revision = random_.one_in(2) ? std::optional(step.number) : std::nullopt;
      step.round = {1, {model_.sync(group, revision, error)}};
      return error.code == ErrorCode::outcome_unknown ? error : Result<void>();
    }
    return run_round(group, random, false, step.round);
  }

  /// All calls are made before any is waited for, so that each means the same ranks on every peer.
  Result<void> run_round(Communicator& group, Random& random, bool fragile, Round& round) {
    std::deque<Trial> trials;
    round.calls = 1 + random.below(max_calls_in_flight);
    while (trials.size() < round.calls) {
      trials.emplace_back(group, random.next(), 3 * settings_.peer_timeout, fragile);
    }
    for (Trial& trial : trials) trial.start(settings_.device);
    Result<void> result;
    if (!fragile && orders_.leave.exchange(false)) {
      group.close();
      result = left();
    }
    // An order of its own on each peer, since only the order of the calls has to agree.
    const std::size_t first = random_.below(round.calls);
    for (std::size_t turn = 0; turn < round.calls; ++turn) {
      const std::size_t index = (first + turn) % round.calls;
      round.outcomes[index] = trials[index].finish();
      if (round.outcomes[index].error == ErrorCode::outcome_unknown) result = trials[index].error();
    }
    return result;
  }

  /// The faults spare the quorum of the whole group only, so a part of it may fail in more ways.
  Result<void> run_split(Communicator& group, Random& random, Step& step) {
    const Members whole = group.members();
    std::vector<std::size_t> color_of(whole->size());
    for (std::size_t& color : color_of) color = random.below(colors);
    step.color = color_of[group.rank()];
    step.round = {1, {{{.kind = CallKind::split}}}};
    auto part = group.split(static_cast<int>(step.color), -group.rank());
    if (!part) {
      step.round.outcomes[0].error =
          expected(part.error(), {ErrorCode::peer_lost, ErrorCode::timeout, ErrorCode::unreachable,
                                  ErrorCode::outcome_unknown})
              .code;
      if (part.error().code == ErrorCode::peer_lost && group.members()->size() == whole->size()) {
        fail("split lost a peer, and the group did not: " + part.error().message);
      }
      return {};
    }
    const Orders::Target target(orders_, *part);
    const auto meet = [&] {
      const auto met =
          part->barrier({.on_peer_loss = OnPeerLoss::retry, .timeout = 3 * settings_.peer_timeout})
              .wait();
      if (!met) expected(met.error(), {ErrorCode::timeout, ErrorCode::outcome_unknown});
      return met.has_value();
    };
    if (!meet()) return {};
    std::size_t found = 0;
    const Members members = part->members();
    for (std::size_t rank = whole->size(); rank-- > 0 && found < members->size();) {
      found += color_of[rank] == step.color && (*whole)[rank].name == (*members)[found].name;
    }
    if (found < members->size()) fail("split gave other members, or another order");

    Round round;
    if (run_round(*part, random, true, round) && meet()) step.split_round = round;
    return {};
  }

  /// Between steps, where this program holds no buffer.
  void report_resources(const Communicator& group) {
    if (process_ != long_lived_process || Clock::now() < next_reading_) return;
    next_reading_ = Clock::now() + 100ms;
    ::malloc_trim(0);
    Reading reading = read_resources(::getpid());
    const Statistics statistics = group.statistics();
    reading.pools_kib = static_cast<long>(
        (statistics.staging_bytes + statistics.undo_bytes + statistics.pinned_bytes) / 1024);
    reading.memory_kib -= reading.pools_kib;
    send({.kind = Event::Kind::reading, .reading = reading});
  }

  void report_traffic(const Communicator& group, bool encrypts) {
    if (Clock::now() < next_observation_) return;
    next_observation_ = Clock::now() + 500ms;
    send({.kind = Event::Kind::seen, .seen = observe_traffic(group, encrypts)});
  }

  /// The kernel lists a thread for a moment after it has been joined.
  void check_released(const Reading& before) const {
    for (const TimePoint deadline = Clock::now() + 5 * settings_.peer_timeout;;) {
      const Reading now = read_resources(::getpid());
      if (now.threads <= before.threads && now.descriptors <= before.descriptors) return;
      if (Clock::now() > deadline) {
        fail(fmt::format("a communicator left {} threads and {} descriptors behind",
                         now.threads - before.threads, now.descriptors - before.descriptors));
      }
      std::this_thread::yield();
    }
  }

  void send(Event event) const {
    event.process = process_;
    event.id = id_;
    events_.send(event);
  }

  const Settings& settings_;
  std::uint16_t master_port_;
  std::size_t process_;
  const bench::Pipe<Event>& events_;
  Random random_;
  Random reset_random_;
  std::uint64_t id_ = 0;
  TimePoint next_reading_;
  TimePoint next_observation_;
  Model model_;
  Orders orders_;
};

}  // namespace

void run_peer(const Settings& settings, std::uint16_t master_port, std::size_t process,
              const bench::Pipe<Event>& events) {
  Worker(settings, master_port, process, events).run();
}

}  // namespace ferrule::soak
