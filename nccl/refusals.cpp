// The rest of NCCL's functions. A program that imports one cannot be loaded unless it exists.
//
// None of them reads an argument, so they declare none. In the C ABI the caller cleans those up.
#include "nccl/group.h"

namespace ferrule::nccl {
namespace {

ncclResult_t unsupported(const char* function, const char* feature) {
  return guarded(function,
                 [&] { throw Failure(ncclInvalidUsage, "Ferrule does not support {}", feature); });
}

constexpr const char* growing = "growing a communicator; make a new one";
constexpr const char* suspending = "suspending a communicator, which holds no device memory here";
constexpr const char* windows = "windows of symmetric memory";
constexpr const char* one_sided = "one-sided calls";
constexpr const char* device_api = "NCCL's device API";
constexpr const char* parameters = "NCCL's table of parameters";
constexpr const char* experts = "NCCL's library for expert parallelism";

}  // namespace

#define REFUSE(function, feature)                                     \
  extern "C" [[gnu::visibility("default")]] ncclResult_t function() { \
    return unsupported(#function, feature);                           \
  }

REFUSE(ncclCommGetUniqueId, growing)
REFUSE(ncclCommGrow, growing)

REFUSE(ncclCommMemStats, suspending)
REFUSE(ncclCommResume, suspending)
REFUSE(ncclCommSuspend, suspending)

REFUSE(ncclCommWindowDeregister, windows)
REFUSE(ncclCommWindowRegister, windows)
REFUSE(ncclWinGetUserPtr, windows)

REFUSE(ncclPutSignal, one_sided)
REFUSE(ncclSignal, one_sided)
REFUSE(ncclWaitSignal, one_sided)

REFUSE(ncclCommQueryProperties, device_api)
REFUSE(ncclDevCommCreate, device_api)
REFUSE(ncclDevCommDestroy, device_api)
REFUSE(ncclGetCftDeviceLeInfo, device_api)
REFUSE(ncclGetLsaDevicePointer, device_api)
REFUSE(ncclGetLsaMultimemDevicePointer, device_api)
REFUSE(ncclGetMultimemDeviceLeInfo, device_api)
REFUSE(ncclGetMultimemDevicePointer, device_api)
REFUSE(ncclGetPeerDeviceLeInfo, device_api)
REFUSE(ncclGetPeerDevicePointer, device_api)
REFUSE(ncclGinBarrierCreateRequirement, device_api)
REFUSE(ncclLLA2ACreateRequirement, device_api)
REFUSE(ncclLsaBarrierCreateRequirement, device_api)

REFUSE(ncclParamBind, parameters)
REFUSE(ncclParamGet, parameters)
REFUSE(ncclParamGetAllParameterKeys, parameters)
REFUSE(ncclParamGetI8, parameters)
REFUSE(ncclParamGetI16, parameters)
REFUSE(ncclParamGetI32, parameters)
REFUSE(ncclParamGetI64, parameters)
REFUSE(ncclParamGetParameter, parameters)
REFUSE(ncclParamGetStr, parameters)
REFUSE(ncclParamGetU8, parameters)
REFUSE(ncclParamGetU16, parameters)
REFUSE(ncclParamGetU32, parameters)
REFUSE(ncclParamGetU64, parameters)

REFUSE(ncclEpCombine, experts)
REFUSE(ncclEpCreateGroup, experts)
REFUSE(ncclEpCreateHandle, experts)
REFUSE(ncclEpDispatch, experts)
REFUSE(ncclEpGroupDestroy, experts)
REFUSE(ncclEpHandleDestroy, experts)

#undef REFUSE

struct Team {
  int ranks, rank, stride;
};

// These have no code to return, so their team has no ranks.
#define REFUSE(function)                                      \
  extern "C" [[gnu::visibility("default")]] Team function() { \
    unsupported(#function, device_api);                       \
    return {};                                                \
  }

REFUSE(ncclTeamLsa)
REFUSE(ncclTeamRail)
REFUSE(ncclTeamWorld)

#undef REFUSE

/// It takes the place of `ncclGroupEnd`, so it must end the group too.
extern "C" [[gnu::visibility("default")]] ncclResult_t ncclGroupSimulateEnd() {
  return guarded(__func__, [] {
    const Failure refusal(ncclInvalidUsage, "Ferrule does not support simulating a group");
    Group& group = Group::of_this_thread();
    group.refuse(refusal);
    group.close();
    throw Failure(refusal);
  });
}

}  // namespace ferrule::nccl
