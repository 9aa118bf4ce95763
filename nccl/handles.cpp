#include "nccl/handles.h"

#include <cstdlib>

#include "nccl/per_process.h"

namespace ferrule::nccl {
namespace {

struct Handles {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Comm>> comms;
};

/// Many programs never destroy their communicators. The other ranks may still need this one's
/// share of the last call, and the master in this process.
void leave_before_exit(int status, void*) {
  guarded("exit", [status] {
    auto& [mutex, comms] = per_process<Handles>();
    std::unique_lock lock(mutex);
    const auto remaining = comms;
    lock.unlock();
    for (const auto& [handle, comm] : remaining) comm->leave_at_exit();
    // Whoever started a rank that has failed should hear of that first.
    if (status == 0) serve_remaining_ranks();
  });
}

}  // namespace

ncclComm_t add_handle(const std::shared_ptr<Comm>& comm) {
  // The driver is loaded by now, so this runs before the driver's own handler.
  [[maybe_unused]] static const int registered = ::on_exit(leave_before_exit, nullptr);
  auto& [mutex, comms] = per_process<Handles>();
  const std::lock_guard lock(mutex);
  comms.emplace(comm.get(), comm);
  return reinterpret_cast<ncclComm_t>(comm.get());
}

std::shared_ptr<Comm> find_comm(ncclComm_t handle) {
  require(handle != nullptr, "the communicator is a null pointer");
  auto& [mutex, comms] = per_process<Handles>();
  const std::lock_guard lock(mutex);
  const auto found = comms.find(handle);
  require(found != comms.end(), "the communicator has been destroyed, or is not of this process");
  return found->second;
}

void remove_handle(const Comm& comm) {
  auto& [mutex, comms] = per_process<Handles>();
  const std::lock_guard lock(mutex);
  comms.erase(&comm);  // The caller holds it, so it is not destroyed under the lock.
}

}  // namespace ferrule::nccl
