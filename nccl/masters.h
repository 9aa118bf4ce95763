// The masters inside this process. There is one for each address and secret, whatever the number
// of communicators.
#pragma once

#include <ferrule/master.h>
#include <ferrule/options.h>

#include <atomic>

namespace ferrule::nccl {

struct HostedMaster {
  Master master;
  /// A rank of this process has left in good order, and the others may have more to do.
  std::atomic<bool> is_left_behind = false;
};

enum class Tenure : std::uint8_t {
  while_used,  ///< It serves until nobody here holds it and no rank is connected.
  for_good,    ///< It serves until the process ends, since a unique id may be used at any time.
};

/// Starts one that admits the ranks with these options, unless it runs already.
std::shared_ptr<HostedMaster> host_master(const std::string& listen, const JoinOptions& options,
                                          Tenure tenure);

void stop_unused_masters();

/// Waits, for a limited time, until no rank is connected to a master that was left behind.
void serve_remaining_ranks();

}  // namespace ferrule::nccl
