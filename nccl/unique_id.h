// Unique ids, which tell the ranks of a new communicator where to meet.
#pragma once

#include <ferrule/options.h>

#include <array>

#include "nccl/abi.h"

namespace ferrule::nccl {

/// Where the master runs.
enum class Venue : std::uint8_t {
  maker,       ///< In the process that made the id.
  first_rank,  ///< In rank 0, at NCCL_COMM_ID.
  outside,     ///< At FERRULE_MASTER.
};

struct Invitation {
  Venue venue = Venue::maker;
  bool is_fixed = false;  ///< It was made under NCCL_COMM_ID, and all such ids are the same.
  JoinOptions options;    ///< With the master, the secret and the group.
};

/// `is_local` says that all ranks are in this process, so that nothing need listen beyond loopback.
ncclUniqueId make_unique_id(bool is_local = false);

Invitation read_unique_id(const ncclUniqueId& id);

/// 128 random bits in hexadecimal.
using Token = std::array<char, 32>;
Token random_token();

/// The name of the group that a token stands for.
std::string group_of(const Token& token);

}  // namespace ferrule::nccl
