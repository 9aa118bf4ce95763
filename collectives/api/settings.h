#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>

#include "engine/base/clock.h"

namespace ferrule {

/// How often a wait asks `JoinOptions::interrupt`.
inline constexpr Duration interrupt_interval = std::chrono::milliseconds(50);

/// The options with the environment filled in and the text trimmed, or what is wrong with them.
Result<JoinOptions> resolve_options(JoinOptions options);

}  // namespace ferrule
