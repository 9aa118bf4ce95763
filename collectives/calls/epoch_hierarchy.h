#pragma once

#include "collectives/schedules/hierarchy.h"
#include "master/control/messages.h"

namespace ferrule {

/// The epoch's topology, in the form that schedules and the cost model read.
Hierarchy hierarchy_of(const Epoch& epoch);

}  // namespace ferrule
