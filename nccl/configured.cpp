// The collectives that take a configuration of their own. It tunes NCCL's kernels, so these are the
// plain calls.
#include "nccl/group.h"

namespace ferrule::nccl {
namespace {

void check_call_config(const ncclCollConfig_t* config) {
  if (config == nullptr) return;
  check_initialized(*config, offsetof(ncclCollConfig_t, tuning), "NCCL_COLLCONFIG_INITIALIZER");
  if (config->size >= sizeof(ncclCollConfig_t) && config->launchCompletionEvent != nullptr) {
    throw Failure(ncclInvalidUsage,
                  "Ferrule launches no kernel, and records no event for a launch");
  }
}

template <class... Arguments>
ncclResult_t configured(const char* function, const ncclCollConfig_t* config,
                        ncclResult_t (*plain)(Arguments...),
                        std::type_identity_t<Arguments>... arguments) {
  const ncclResult_t checked = grouped(function, [&](Group&) { check_call_config(config); });
  return checked == ncclSuccess ? plain(arguments...) : checked;
}

}  // namespace
}  // namespace ferrule::nccl

using ferrule::nccl::configured;

ncclResult_t ncclAllReduceConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclAllReduce, input, output, count, type, op, comm, stream);
}

ncclResult_t ncclReduceConfig(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclReduce, input, output, count, type, op, root, comm,
                    stream);
}

ncclResult_t ncclReduceScatterConfig(const void* input, void* output, std::size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclReduceScatter, input, output, count, type, op, comm,
                    stream);
}

ncclResult_t ncclBroadcastConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, int root, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclBroadcast, input, output, count, type, root, comm,
                    stream);
}

ncclResult_t ncclAllGatherConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclAllGather, input, output, count, type, comm, stream);
}

ncclResult_t ncclAlltoAllConfig(const void* input, void* output, std::size_t count,
                                ncclDataType_t type, ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclAlltoAll, input, output, count, type, comm, stream);
}

ncclResult_t ncclGatherConfig(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclGather, input, output, count, type, root, comm, stream);
}

ncclResult_t ncclScatterConfig(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config) {
  return configured(__func__, config, ncclScatter, input, output, count, type, root, comm, stream);
}
