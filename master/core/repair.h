// From the survivors' progress to the way in which their calls resume. A pure function.
#pragma once

#include "master/core/settlement.h"

namespace ferrule {

/// One for each call from `first_call` on of which a survivor has finished some elements. All of
/// those are kept, since that survivor no longer has its input there.
std::vector<Repair> plan_repairs(const Epoch& epoch, std::span<const Reporter> survivors,
                                 std::uint64_t first_call);

}  // namespace ferrule
