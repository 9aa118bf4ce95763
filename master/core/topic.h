// What the master tells the followers of one topic. It is a function of what they last said, so a
// new master needs nothing from the old one.
//
// The subscribers form a chain that begins at the publishers and visits each site once. Every link
// then carries a revision one time, and since chunks are passed on as they arrive, the last
// subscriber has it soon after the first.
#pragma once

#include <span>
#include <vector>

#include "master/control/follower_messages.h"

namespace ferrule {

/// Takes the followers in the order of their arrival, with at most one publisher for each shard,
/// and returns a bulletin for each.
std::vector<Bulletin> bulletins_for(std::span<const Follow* const> followers);

}  // namespace ferrule
