// `ferrule status`: asks a master about its run.
#pragma once

#include <string>

#include "master/control/messages.h"

namespace ferrule {

/// Without a `secret_file` the secret, if any, comes from the environment.
Result<Status> fetch_status(std::string_view master, const std::string& secret_file = {});

}  // namespace ferrule
