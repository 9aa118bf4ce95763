// What the cost model adds up. A cost is the time of the busiest rank, in the bytes that a LAN
// moves in that time. All costs are whole numbers, so that no rounding mode or CPU can tip a
// choice.
#pragma once

#include "collectives/schedules/schedule.h"

namespace ferrule {

using Cost = std::uint64_t;

/// A collective among some peers, whose `bytes` are the whole buffer, or one part if it has parts.
struct Load {
  Collective collective;
  Cost peers;
  Cost bytes;
};

/// What an algorithm asks of the links that lead out of the busiest host or site.
struct Traffic {
  Cost crossings = 0;  ///< One after the other.
  Cost bytes = 0;      ///< Each way.
  Cost partners = 0;   ///< Of one rank, on the other side.
};

/// The time of a flat algorithm on a LAN.
Cost cost_on_lan(const Load& load, Algorithm algorithm);

/// The traffic of a flat algorithm. Only the ring follows the division, so the others are taken to
/// meet the ranks in the worst order.
Traffic traffic_of(const Load& load, Algorithm algorithm, const Hierarchy::Division& division);

/// The time that the traffic takes on top of that on a LAN.
Cost cost_across(const Distance& distance, const Traffic& traffic);

/// The time to move `bytes` from or to all of `peers`, along so many trees with different roots.
Cost cost_of_trees(Algorithm form, Cost peers, Cost trees, Cost bytes, const Distance& distance);

/// Bytes that are reduced as well as sent.
constexpr Cost reduced(Cost bytes) { return bytes + bytes / 4; }

}  // namespace ferrule
