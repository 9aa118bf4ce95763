// The options with which a rank joins, as far as the environment decides them.
#pragma once

#include <ferrule/options.h>

namespace ferrule::nccl {

/// They have a secret only if the user gave one, and a master only if FERRULE_MASTER names one.
JoinOptions options_from_environment();

bool has_secret(const JoinOptions& options);

/// It takes the place of FERRULE_SECRET from now on. An empty one takes that back.
void set_program_secret(std::string secret);

}  // namespace ferrule::nccl
