// `optimize_ring`, on the caller's thread: collective calls that keep the members in step while
// each probes its links and the master solves.
#pragma once

#include "collectives/api/communicator_impl.h"

namespace ferrule {

Result<RingReport> optimize_ring(detail::CommunicatorImpl& impl, Duration max_age);

}  // namespace ferrule
