// The communicators of this process. A handle is looked up and never followed, so a stale one is an
// error, and a thread inside a call keeps its communicator while another thread aborts it.
#pragma once

#include "nccl/comm.h"

namespace ferrule::nccl {

ncclComm_t add_handle(const std::shared_ptr<Comm>& comm);
std::shared_ptr<Comm> find_comm(ncclComm_t handle);
void remove_handle(const Comm& comm);

/// Another thread of the program may be watching the place, in order to abort an init.
inline void hand_out(ncclComm_t& place, ncclComm_t handle) {
  __atomic_store_n(&place, handle, __ATOMIC_RELEASE);
}

}  // namespace ferrule::nccl
