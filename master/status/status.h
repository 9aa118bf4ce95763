// `ferrule status`: asks a master about its run.
#pragma once

#include <string>

#include "engine/base/clock.h"
#include "engine/net/address.h"
#include "engine/net/secret.h"
#include "master/control/messages.h"

namespace ferrule {

/// Without a `secret_file` the secret, if any, comes from the environment.
Result<Status> fetch_status(std::string_view master, const std::string& secret_file = {});
/// The master gets `patience` to take the connection, and three times as long to answer.
Result<Status> fetch_status(const Endpoint& master, const SecretPtr& secret, Duration patience);

}  // namespace ferrule
