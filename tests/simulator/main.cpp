// ferrule-simulator: plays seeds, and reports which of them broke a guarantee.
#include <algorithm>
#include <charconv>
#include <chrono>
#include <map>

#include "master/control/messages.h"
#include "tests/simulator/scenario.h"

namespace ferrule::simulator {
namespace {

constexpr std::string_view usage = R"(Usage: ferrule-simulator (--seed N | --seeds A..B) [OPTIONS]
  --seed N          Play one seed, with a trace.
  --seeds A..B      Play the seeds A to B, both included, or only A. May be repeated.
  --peers N         Use N peers, from 1 to 4096, instead of the number that the seed draws.
  --twice           Play each seed twice, and fail unless both runs are the same.
  --cover           Fail if some fault or way of recovering never occurred.
  --sabotage NAME   Break the protocol: forge-votes, strip-kept, drop-detach, skip-restore
                    or skip-halt.
)";

constexpr std::size_t failures_shown_per_rule = 5;

struct Command {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> seeds;
  Settings settings;
  bool twice = false;
  bool cover = false;
};

std::optional<std::uint64_t> parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

bool parse_option(std::string_view name, std::string_view value, Command& command) {
  if (name == "--seed" || name == "--seeds") {
    const std::size_t dots = name == "--seeds" ? value.find("..") : std::string_view::npos;
    const auto first = parse_number(value.substr(0, dots));
    const auto last = dots == std::string_view::npos ? first : parse_number(value.substr(dots + 2));
    if (!first || !last || *first > *last || *last == UINT64_MAX) return false;
    command.seeds.emplace_back(*first, *last);
    command.settings.tracing = name == "--seed";
    return true;
  }
  if (name == "--peers") {
    command.settings.peers = parse_number(value);
    return command.settings.peers >= 1U && command.settings.peers <= max_peers;
  }
  constexpr std::array<std::string_view, 5> sabotages{"forge-votes", "strip-kept", "drop-detach",
                                                      "skip-restore", "skip-halt"};
  const auto* found = std::find(sabotages.begin(), sabotages.end(), value);
  if (name != "--sabotage" || found == sabotages.end()) return false;
  command.settings.sabotage = static_cast<Sabotage>(found - sabotages.begin() + 1);
  return true;
}

std::optional<Command> parse(std::span<char*> words) {
  Command command;
  for (std::size_t index = 0; index < words.size(); ++index) {
    const std::string_view name = words[index];
    if (name == "--twice") {
      command.twice = true;
    } else if (name == "--cover") {
      command.cover = true;
    } else if (++index == words.size() || !parse_option(name, words[index], command)) {
      return std::nullopt;
    }
  }
  if (command.seeds.empty()) return std::nullopt;
  return command;
}

/// Returns whether all is well.
bool print_counters(const Counters& totals, bool cover) {
  bool covered = true;
  for (std::size_t index = 0; index < totals.size(); ++index) {
    const bool missing = cover && totals[index] == 0 &&
                         static_cast<Counter>(index) != Counter::known_limit_false_death;
    fmt::print("{:36} {:>11}{}\n", counter_names[index], totals[index],
               missing ? "  never occurred" : "");
    covered = covered && !missing;
  }
  return covered;
}

Report play_seed(std::uint64_t seed, const Settings& settings) {
  Report report = simulate(seed, settings);
  for (const Report& part :
       {simulate_sickness(seed, settings), simulate_repairs(seed, settings),
        simulate_homes(seed, settings), simulate_sync(seed), simulate_messages(seed, settings),
        simulate_publishing(seed, settings)}) {
    if (report.violation.empty()) report.violation = part.violation;
    report.events += part.events;
    report.fingerprint = mix(report.fingerprint, part.fingerprint);
    for (std::size_t index = 0; index < part.counters.size(); ++index) {
      report.counters[index] += part.counters[index];
    }
  }
  return report;
}

bool play(const Command& command) {
  const TimePoint start = Clock::now();
  Counters totals{};
  std::uint64_t seeds = 0;
  std::uint64_t events = 0;
  std::map<std::string, std::size_t> failures;
  for (const auto& [first, last] : command.seeds) {
    for (std::uint64_t seed = first; seed <= last; ++seed, ++seeds) {
      Report report = play_seed(seed, command.settings);
      if (command.twice && play_seed(seed, command.settings) != report) {
        report.violation = "determinism: a second run differs from the first";
      }
      for (std::size_t index = 0; index < totals.size(); ++index) {
        totals[index] += report.counters[index];
      }
      events += report.events;
      if (report.violation.empty()) continue;
      const std::string rule = report.violation.substr(0, report.violation.find(':'));
      if (++failures[rule] <= failures_shown_per_rule) {
        fmt::print("seed {} breaks {}\n", seed, report.violation);
        std::fflush(stdout);
      }
    }
  }
  const bool covered = print_counters(totals, command.cover);
  for (const auto& [rule, count] : failures) fmt::print("{} seeds break {}\n", count, rule);
  const bool passed = covered && failures.empty();
  fmt::print("{}: {} seeds, {} events, {:.1f} s\n", passed ? "passed" : "FAILED", seeds, events,
             to_seconds(Clock::now() - start));
  return passed;
}

}  // namespace
}  // namespace ferrule::simulator

int main(int count, char** words) {
  using namespace ferrule::simulator;
  const auto command = parse(std::span(words, count).subspan(1));
  if (!command) {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  return play(*command) ? 0 : 1;
}
