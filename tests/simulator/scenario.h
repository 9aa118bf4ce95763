// One seed: draws a run and its faults, plays them, and then demands that every peer makes
// progress again.
#pragma once

#include <optional>

#include "tests/simulator/world.h"

namespace ferrule::simulator {

struct Settings {
  std::optional<std::size_t> peers;  ///< Drawn from the seed if empty.
  bool tracing = false;
  Sabotage sabotage = Sabotage::none;
};

struct Report {
  std::string violation;  ///< Empty if the seed passed.
  Counters counters{};
  std::uint64_t events = 0;
  std::uint64_t fingerprint = 0;

  bool operator==(const Report&) const = default;
};

/// Plays a scenario in that world, up to its end or its first violation.
Report report_on(const World& world, const Task& scenario);

Report simulate(std::uint64_t seed, const Settings& settings);

/// The same seed as a run in which the links of one peer, or of one machine, fall sick.
Report simulate_sickness(std::uint64_t seed, const Settings& settings);

/// The same seed as a run whose calls resume, with faults that are aimed at their repairs.
Report simulate_repairs(std::uint64_t seed, const Settings& settings);

/// The same seed as a run across sites, with hosts behind NAT.
Report simulate_homes(std::uint64_t seed, const Settings& settings);

/// The same seed as a sync of shared state.
Report simulate_sync(std::uint64_t seed);

/// The same seed as sends and receives.
Report simulate_messages(std::uint64_t seed, const Settings& settings);

/// The same seed as a topic with publishers and subscribers.
Report simulate_publishing(std::uint64_t seed, const Settings& settings);

}  // namespace ferrule::simulator
