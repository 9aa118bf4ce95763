#include "bench/backends/ferrule/recovery.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <stdexcept>
#include <thread>

#include "bench/backends/ferrule/ferrule_backend.h"
#include "bench/harness/data.h"
#include "bench/harness/measure.h"
#include "bench/harness/report.h"

namespace ferrule::bench {
namespace {

constexpr int max_misses_per_trial = 20;

/// From the victim, as it enters the operation that the signal is aimed at.
struct Cue {
  Clock::time_point start;
  Measurement ordinary;
};

/// From each survivor, about the first operation whose result lacks the victim.
struct Outcome {
  Clock::time_point start;
  Clock::time_point end;
  std::size_t wrong;
};

struct Trial {
  const Options& options;
  const Case& what;
  int victim;
  double moment;  ///< When the signal is sent, as a fraction of an ordinary operation.
  Pipe<Cue> cues{};
  Pipe<Outcome> outcomes{};
};

std::vector<int> ranks_among(const Members& founders, const Members& peers) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(*founders); ++rank) {
    const auto is_it = [&](const Peer& peer) { return peer.id == (*founders)[rank].id; };
    if (std::ranges::any_of(*peers, is_it)) ranks.push_back(rank);
  }
  return ranks;
}

/// Against the inputs of the contributors that the report names for each range.
std::size_t count_wrong(const Call& call, const Data& data, const Members& founders,
                        Report report) {
  if (report.ranges.empty()) report.ranges.push_back({0, call.count, report.contributors});
  std::size_t wrong = call.count;
  for (const auto& [offset, count, contributors] : report.ranges) {
    const std::byte* start = call.output + offset * size_of(call.type);
    wrong -= count -
             data.reduction(ranks_among(founders, contributors)).count_wrong(start, count, offset);
  }
  return wrong;
}

void run_peer(const Trial& trial, Communicator& communicator) {
  FerruleBackend backend(communicator, trial.options);
  const Members founders = communicator.members();
  const Memory buffer(trial.what.bytes(), backend.allocate(trial.what.bytes()));
  const Measurement ordinary = measure(backend, trial.options, trial.what, true, Memory(0), buffer);

  const Call call{trial.what, true, buffer.data, buffer.data};
  const Data data(call, trial.options.seed);
  const Pattern input = data.input(backend.rank);
  const Clock::time_point deadline = Clock::now() + trial.options.timeout;
  std::size_t wrong = 0;
  for (bool first = true; Clock::now() < deadline; first = false) {
    input.fill(buffer.data, call.count);
    backend.barrier();
    const Clock::time_point start = Clock::now();
    if (first && backend.rank == trial.victim) trial.cues.send({start, ordinary});
    const Report report = backend.run(call).value();
    const Clock::time_point end = Clock::now();
    // The check must not take a core from a survivor that is still being timed.
    backend.barrier();
    const std::vector<int> ranks = ranks_among(founders, report.contributors);
    wrong += count_wrong(call, data, founders, report);
    if (std::ssize(ranks) == call.peers) continue;
    if (std::ssize(ranks) != call.peers - 1 ||
        std::count(ranks.begin(), ranks.end(), trial.victim) > 0) {
      throw std::runtime_error("the group lost a peer that was sent no signal");
    }
    return trial.outcomes.send({start, end, wrong});
  }
  throw std::runtime_error("no peer was lost within --timeout");
}

void run_trial(const Trial& trial, RecoveryRow& row) {
  Children children(trial.options);
  start_local_group(children, trial.options,
                    [&](Communicator& communicator) { run_peer(trial, communicator); });
  const Cue cue = children.receive(trial.cues);
  std::this_thread::sleep_until(cue.start +
                                trial.moment * Microseconds(cue.ordinary.time_us.median));
  const Clock::time_point signalled = Clock::now();
  children.sacrifice(trial.victim, trial.options.freeze ? SIGSTOP : SIGKILL);

  Clock::time_point first_start = Clock::time_point::max();
  Clock::time_point last_end = signalled;
  row.wrong += cue.ordinary.wrong;
  for (int survivor = 1; survivor < trial.options.peers; ++survivor) {
    const Outcome outcome = children.receive(trial.outcomes);
    first_start = std::min(first_start, outcome.start);
    last_end = std::max(last_end, outcome.end);
    row.wrong += outcome.wrong;
  }
  children.wait();

  // If the signal came before that operation began, the time would include the check of another.
  if (signalled < first_start) {
    ++row.missed;
    return;
  }
  row.ordinary_us.push_back(cue.ordinary.time_us.median);
  row.recovery_us.push_back(Microseconds(last_end - signalled).count());
}

/// One trial, as one of the peers of a given master. The last rank kills itself.
void run_as_peer(const Options& options) {
  Communicator communicator = join_group(options, options.join);
  FerruleBackend backend(communicator, options);
  const Members founders = communicator.members();
  const Case& what = options.cases.front();
  const Memory buffer(what.bytes(), backend.allocate(what.bytes()));
  const Measurement ordinary = measure(backend, options, what, true, Memory(0), buffer);
  const Call call{what, true, buffer.data, buffer.data};
  const Data data(call, options.seed);
  data.input(backend.rank).fill(buffer.data, call.count);
  backend.barrier();

  const auto death = Clock::now() + *options.moment * Microseconds(ordinary.time_us.median);
  std::jthread killer;
  if (backend.rank == backend.peers - 1) {
    killer = std::jthread([&] {
      std::this_thread::sleep_until(death);
      kill(getpid(), options.freeze ? SIGSTOP : SIGKILL);
    });
  }
  const Report report = backend.run(call).value();
  const double recovery_us = Microseconds(Clock::now() - death).count();
  if (std::cmp_equal(report.peers(), backend.peers)) {
    throw std::runtime_error("the operation ended before --moment");
  }
  backend.barrier();
  const std::size_t wrong = ordinary.wrong + count_wrong(call, data, founders, report);
  double worst[] = {recovery_us, static_cast<double>(wrong)};
  backend.maximum(worst);
  if (backend.rank == 0) {
    const RecoveryRow row{
        what, {ordinary.time_us.median}, {worst[0]}, 0, static_cast<std::size_t>(worst[1])};
    print_recovery_heading(options);
    print_row(row);
    finish_report(options, std::vector{row});
  }
  if (wrong > 0) throw std::runtime_error(fmt::format("{} elements were wrong", wrong));
}

}  // namespace

void run_recovery(const Options& options) {
  if (!options.join.master.empty()) return run_as_peer(options);
  std::mt19937_64 random(options.seed);
  std::uniform_int_distribution victims(0, options.peers - 1);
  std::uniform_real_distribution moments(0.0, 1.0);
  print_recovery_heading(options);
  std::vector<RecoveryRow> rows;
  std::size_t wrong = 0;
  for (const Case& what : options.cases) {
    RecoveryRow row{what};
    while (std::ssize(row.recovery_us) < options.trials) {
      if (row.missed > max_misses_per_trial * options.trials) {
        throw std::runtime_error("the signals keep missing the operation; use a larger size");
      }
      run_trial({options, what, victims(random), options.moment.value_or(moments(random))}, row);
    }
    print_row(row);
    wrong += row.wrong;
    rows.push_back(row);
  }
  finish_report(options, rows);
  if (wrong > 0) throw std::runtime_error(fmt::format("{} elements were wrong", wrong));
}

}  // namespace ferrule::bench
