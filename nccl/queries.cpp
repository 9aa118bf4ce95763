// The exported functions that involve no other rank.
#include <cstring>

#include "nccl/handles.h"
#include "nccl/settings.h"

using namespace ferrule::nccl;

ncclResult_t ncclGetVersion(int* version) {
  // 2.28.9 has all the collectives. A later number would invite one-sided calls, growing and
  // suspending, which programs try only if the version says that they can.
  constexpr int reported = 22809;
  return guarded(__func__, [&] { required(version, "place for the version") = reported; });
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "a CUDA call failed (NCCL_DEBUG=WARN prints the cause)";
    case ncclSystemError:
      return "the system refused a resource (NCCL_DEBUG=WARN prints the cause)";
    case ncclInternalError:
      return "internal error in Ferrule (NCCL_DEBUG=WARN prints the cause)";
    case ncclInvalidArgument:
      return "invalid argument (NCCL_DEBUG=WARN prints the cause)";
    case ncclInvalidUsage:
      return "invalid usage, or not supported by Ferrule (NCCL_DEBUG=WARN prints the cause)";
    case ncclRemoteError:
      return "another rank or the network failed (NCCL_DEBUG=WARN prints the cause)";
    case ncclInProgress:
      return "still in progress";
  }
  return "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) { return last_error(); }

void ncclResetDebugInit() { guarded(__func__, reset_log); }

void ncclParamDumpAll() {
  guarded(__func__, [] { throw Failure(ncclInvalidUsage, "Ferrule has no table of parameters"); });
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config) {
  return guarded(__func__, [&] {
    if (config == nullptr) return set_program_secret({});
    check_initialized(*config, sizeof(*config), "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    if (config->mode == NCCL_ENCRYPTION_MODE_NONE) return set_program_secret({});
    require(config->mode == NCCL_ENCRYPTION_MODE_PSK, "the mode {} is unknown", config->mode);
    require(std::strlen(&required(config->psk, "key")) >= 32, "the key has fewer than 32 bytes");
    set_program_secret(config->psk);
  });
}

ncclResult_t ncclMemAlloc(void** memory, std::size_t bytes) {
  return guarded(__func__, [&] {
    void*& place = required(memory, "place for the address") = nullptr;
    if (bytes > 0) place = Device::current().allocate(bytes);
  });
}

ncclResult_t ncclMemFree(void* memory) {
  return guarded(__func__, [&] {
    if (memory != nullptr) Device::deallocate(memory);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return guarded(__func__,
                 [&] { required(state, "place for the state") = find_comm(comm)->state(); });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  return guarded(__func__,
                 [&] { required(ranks, "place for the count") = find_comm(comm)->roster().ranks; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__,
                 [&] { required(rank, "place for the rank") = find_comm(comm)->roster().rank; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__, [&] {
    required(device, "place for the device") = find_comm(comm)->device.ordinal();
  });
}

/// All data goes through pinned host memory, so there is nothing to register.
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, std::size_t, void** handle) {
  return guarded(__func__, [&] {
    find_comm(comm);
    required(handle, "place for the handle") = buffer;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void*) {
  return guarded(__func__, [&] { find_comm(comm); });
}
