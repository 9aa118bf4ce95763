// Sorts the members of an epoch into sites, and sums the network up for each level.
#pragma once

#include <span>

#include "master/control/messages.h"

namespace ferrule {

/// Sets the members' site numbers and the levels, from the labels and the zones.
void chart(Epoch& epoch);

/// Also fills in the members' rows, which are in the order of their ranks.
StatusTopology describe_topology(const Epoch& epoch, std::span<StatusRow> rows);

}  // namespace ferrule
