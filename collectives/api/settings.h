#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>

#include <string_view>

namespace ferrule {

/// The options with the environment filled in and the text trimmed, or what is wrong with them.
Result<JoinOptions> resolve_options(JoinOptions options);

/// As FERRULE_ALGO spells it.
std::string_view name_of(Algorithm algorithm);

}  // namespace ferrule
