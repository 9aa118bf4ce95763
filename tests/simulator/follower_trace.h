// What followers say, in words for a trace.
#pragma once

#include <string>

#include "collectives/publishing/follower_io.h"

namespace ferrule::simulator {

std::string text_of(const Follow& follow);
std::string text_of(const Bulletin& bulletin);
std::string text_of(const Summons& summons);
std::string text_of(const publishing::Frame& frame);

}  // namespace ferrule::simulator
