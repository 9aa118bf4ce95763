// A peer's process: joins, runs steps until it is out of the group, and joins again.
#pragma once

#include "bench/harness/posix.h"
#include "tests/soak/soak.h"

namespace ferrule::soak {

/// The process that is never killed, and reports its resources.
inline constexpr std::size_t long_lived_process = 0;
/// The first this many processes found the group.
inline constexpr std::size_t founders = 4;

/// Returns after `exit_signal`.
void run_peer(const Settings& settings, std::uint16_t master_port, std::size_t process,
              const bench::Pipe<Event>& events);

}  // namespace ferrule::soak
