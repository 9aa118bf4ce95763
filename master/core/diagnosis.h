// Who, or which link, holds a group back.
#pragma once

#include <span>

#include "master/control/messages.h"

namespace ferrule {

/// Marks the straggler among the members of one group, and the bottleneck among its links.
void diagnose(std::span<StatusRow> members, std::span<StatusLink> links);

}  // namespace ferrule
