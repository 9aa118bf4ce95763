#include "nccl/group.h"

#include <algorithm>

#include "engine/base/limits.h"
#include "nccl/handles.h"

namespace ferrule::nccl {
namespace {

/// One communicator's part of a group.
struct Share {
  Communicator* communicator = nullptr;
  std::size_t sends = 0;
  int unmatched_sends_to_self = 0;
  std::list<Flight> flights;
};

using Shares = std::map<Comm*, Share>;

/// Everything that can refuse a call comes before the first starts, so a refusal breaks nothing.
Shares check_launches(std::span<const Launch> launches) {
  Shares shares;
  for (const Launch& launch : launches) {
    launch.comm->device.check_not_captured(launch.stream);
    Share& share = shares[launch.comm.get()];
    const bool is_send = launch.kind == Launch::Kind::send;
    if (is_send) ++share.sends;
    if (launch.peer == launch.comm->roster().rank)
      share.unmatched_sends_to_self += is_send ? 1 : -1;
  }
  for (auto& [comm, share] : shares) {
    if (share.unmatched_sends_to_self != 0) {
      throw Failure(ncclInvalidUsage,
                    "a rank's send to itself and the matching receive must be in one group");
    }
    if (share.sends > max_pending_sends) {
      throw Failure(ncclInvalidUsage, "the group has {} sends on one communicator, and may have {}",
                    share.sends, max_pending_sends);
    }
    if (share.sends > 0) comm->await_at_most(max_pending_sends - share.sends, Launch::Kind::send);
    share.communicator = &comm->communicator();
  }
  return shares;
}

void start_launches(std::span<const Launch> launches) {
  Shares shares = check_launches(launches);
  std::optional<Failure> failure;
  {
    const StreamBatch side_by_side;
    try {
      for (const Launch& launch : launches) {
        Share& share = shares.at(launch.comm.get());
        const CallOptions options{.restore = false,
                                  .stream = launch.stream,
                                  .stream_ordered = true,
                                  .factor = launch.reduction.factor,
                                  .leave_on_failure = true};
        share.flights.push_back({launch.reduction.host_factor,
                                 launch.start(*share.communicator, options), launch.kind});
      }
    } catch (...) {
      // Half a group cannot be taken back, and the other ranks must not wait for the rest.
      failure = Failure::current();
      for (auto& [comm, share] : shares) comm->fail(*failure);
    }
  }
  for (auto& [comm, share] : shares) comm->keep(std::move(share.flights));
  if (failure) throw Failure(*failure);
}

/// It looks at each in turn, since one may be waiting for another that has failed.
void await_arrivals(std::span<const Arrival> arrivals) {
  const auto is_late = [](const Arrival& one) { return one.is_awaited && !one.comm->forms_soon(); };
  while (std::ranges::count_if(arrivals, is_late) > 0) continue;
}

/// A program that is told of the failure at once gets no handle to free.
void cancel(const Arrival& arrival) {
  arrival.comm->abort();
  if (!arrival.is_awaited) return;
  remove_handle(*arrival.comm);
  hand_out(*arrival.handle, nullptr);
}

}  // namespace

Group& Group::of_this_thread() {
  // A destructor of a static object may still make calls after those of the thread have run. So
  // this one is never destroyed, and it holds no memory between groups.
  alignas(Group) static thread_local std::byte storage[sizeof(Group)];
  static thread_local auto* const group = new (storage) Group;
  return *group;
}

ncclResult_t Group::close() {
  if (depth_ == 0) throw Failure(ncclInvalidUsage, "no group has been started on this thread");
  if (--depth_ > 0) return ncclSuccess;
  const Work work = std::exchange(work_, {});
  ncclResult_t result = ncclSuccess;
  try {
    if (work.refusal) throw Failure(*work.refusal);
    start_launches(work.launches);
    await_arrivals(work.arrivals);
    if (!std::ranges::all_of(work.arrivals, &Arrival::is_awaited)) result = ncclInProgress;
  } catch (...) {
    for (const Arrival& arrival : work.arrivals) cancel(arrival);
    throw;
  }
  for (const auto& ending : work.endings) {
    if (ending() == ncclInProgress) result = ncclInProgress;
  }
  return result;
}

}  // namespace ferrule::nccl
