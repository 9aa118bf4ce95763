// Resets this process's own TCP connections to other peers, as a router or a NAT might.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tests/soak/soak.h"

namespace ferrule::soak {

/// Resets one of them or all, and returns how many. The lines to the master are spared.
std::size_t reset_links(std::uint16_t master_port, Random& random);

}  // namespace ferrule::soak
