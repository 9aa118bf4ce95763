#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>

namespace ferrule {

/// The options with the environment filled in and the text trimmed, or what is wrong with them.
Result<JoinOptions> resolve_options(JoinOptions options);

}  // namespace ferrule
