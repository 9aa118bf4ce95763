// A send over a long link ends only when its acknowledgement is back, a round trip later. If it
// reads the caller's memory, the call must wait for that, and so must a step that overwrites it.
// If it reads a slot, neither has to.
#pragma once

#include "collectives/schedules/schedule.h"

namespace ferrule {

/// Makes every distant send read a copy in scratch, if the copies take less time than they save.
Schedule detach_distant_sends(Schedule schedule, std::size_t element_bytes);

}  // namespace ferrule
