// Sorts the members of an epoch into sites, and sums the network up for each level.
#pragma once

#include <span>

#include "master/control/messages.h"

namespace ferrule {

/// Sets the members' site numbers and the levels, from the labels and the zones. It drops the zones
/// of a group on one LAN.
void chart_sites(Epoch& epoch);

/// What a user can do so that this peer has a way to every other.
std::string advice_for(const Member& peer);

/// Also fills in the members' rows, which are in the order of their ranks.
StatusTopology describe_topology(const Epoch& epoch, std::span<StatusRow> rows);

}  // namespace ferrule
