// Arguments that are refused or ignored, after which the communicator still works.
#include <dlfcn.h>
#include <string.h>

#include "cases.h"
#include "harness.h"

static void pass_bad_calls(const struct Rank* self) {
  const ncclResult_t bad = ncclInvalidArgument;
  ncclComm_t comm = self->comm;
  CUstream stream = self->stream;
  int* data = allocate(self, 64 * sizeof(int));
  int on_host = 1;
  REFUSED(bad, "null", ncclAllReduce(data, data, 1, ncclInt, ncclSum, NULL, stream));
  REFUSED(bad, "null", ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, stream));
  REFUSED(bad, "type 12", ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, stream));
  REFUSED(bad, "operator 5", ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, comm, stream));
  REFUSED(bad, "32 TiB", ncclAllGather(data, data, (size_t)-1, ncclInt, comm, stream));
  REFUSED(bad, "device or managed", ncclBcast(&on_host, 1, ncclInt, 0, comm, stream));
  REFUSED(bad, "overlap", ncclAllReduce(data, data + 1, 8, ncclInt, ncclSum, comm, stream));
  REFUSED(bad, "overlap", ncclAllGather(data, data, 8, ncclInt, comm, stream));
  REFUSED(bad, "root is 2", ncclBcast(data, 1, ncclInt, 2, comm, stream));
  REFUSED(bad, "peer is -1", ncclRecv(data, 1, ncclInt, -1, comm, stream));
  REFUSED(ncclInvalidUsage, "itself", ncclSend(data, 1, ncclInt, self->rank, comm, stream));
  REFUSED(ncclInvalidUsage, "no group", ncclGroupEnd());
  if (count_devices() > 1) {
    const struct Rank elsewhere = open_device(0, 1, self->device + 1);
    int* foreign = device_int(&elsewhere, 0);
    REFUSED(bad, "is on device", ncclBcast(foreign, 1, ncclInt, 0, comm, stream));
  }

  ncclRedOp_t op;
  NCCL(ncclRedOpCreatePreMulSum(&op, &on_host, ncclInt, ncclScalarHostImmediate, comm));
  REFUSED(bad, "made for int32", ncclAllReduce(data, data, 1, ncclFloat, op, comm, stream));
  NCCL(ncclRedOpDestroy(op, comm));
  REFUSED(bad, "operator", ncclRedOpDestroy(op, comm));
  REFUSED(bad, "operator", ncclRedOpDestroy(ncclSum, comm));

  // None of a group's calls starts if one is refused.
  NCCL(ncclGroupStart());
  NCCL(ncclAllReduce(data, data, 8, ncclInt, ncclMin, comm, stream));
  EXPECT(bad, ncclBcast(data, 1, ncclInt, 9, comm, stream));
  REFUSED(bad, "root is 9", ncclGroupEnd());
  NCCL(ncclGroupStart());
  for (int index = 0; index <= 4096; ++index) NCCL(ncclSend(data, 1, ncclInt, 0, comm, stream));
  REFUSED(ncclInvalidUsage, "4097 sends", ncclGroupEnd());
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  NCCL(ncclGroupStart());
  NCCL(ncclAllReduce(data, data, 8, ncclInt, ncclMin, comm, stream));
  REFUSED(ncclInvalidUsage, "simulating", ncclGroupSimulateEnd(&estimate));

  ncclWindow_t window;
  REFUSED(ncclInvalidUsage, "ncclCommWindowRegister: Ferrule does not support",
          ncclCommWindowRegister(comm, data, 64, &window, 0));
  void* registration = NULL;
  NCCL(ncclCommRegister(comm, data, 64, &registration));
  NCCL(ncclCommDeregister(comm, registration));
}

static void pass_bad_formations(const struct Rank* self) {
  const ncclResult_t bad = ncclInvalidArgument;
  ncclComm_t made = self->comm;
  const ncclUniqueId foreign = {{0}};
  REFUSED(bad, "every rank must load", ncclCommInitRank(&made, 1, foreign, 0));
  CHECK(made == NULL);
  REFUSED(bad, "no rank 2 among 2", ncclCommInitRank(&made, 2, shared->id, 2));
  REFUSED(bad, "null", ncclCommInitRank(NULL, 1, shared->id, 0));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 2;
  REFUSED(bad, "0 or 1", ncclCommInitRankConfig(&made, 1, shared->id, 0, &config));
  memset(&config, 0, sizeof(config));
  REFUSED(bad, "NCCL_CONFIG_INITIALIZER", ncclCommSplit(self->comm, 0, 0, &made, &config));
  int ranks[] = {self->rank, 7};
  REFUSED(bad, "is excluded", ncclCommShrink(self->comm, ranks, 1, &made, NULL, NCCL_SHRINK_ABORT));
  REFUSED(bad, "no rank 7", ncclCommShrink(self->comm, ranks + 1, 1, &made, NULL, 0));
  ncclComm_t pair[2];
  const int devices[] = {0, 1000};
  REFUSED(bad, "no device 1000", ncclCommInitAll(pair, 2, devices));
  CHECK(pair[0] == NULL && pair[1] == NULL);
}

/// Only one rank makes the bad calls, so the sum also shows that the other never heard of them.
static void pass_bad_arguments(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  if (rank == 1) {
    pass_bad_calls(&self);
    pass_bad_formations(&self);
  }
  CHECK(sum_of(&self, 21) == 42);
  NCCL(ncclCommDestroy(self.comm));
  REFUSED(ncclInvalidArgument, "destroyed", ncclCommDestroy(self.comm));
  NCCL(ncclCommDestroy(NULL));
  NCCL(ncclCommAbort(NULL));
}

void test_arguments(void) { run_processes(2, pass_bad_arguments); }

/// An older nccl.h has neither these calls nor their struct. abi_test.py checks them in a newer
/// one.
static void call_with_a_config(int rank, int ranks) {
  struct {
    size_t size;
    unsigned magic, version;
    char tuning[48];
    CUevent launch_completion;
  } config = {sizeof(config), 0xcafebeef, 23203};
  ncclResult_t (*reduce)(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t,
                         CUstream, const void*);
  *(void**)&reduce = dlsym(RTLD_DEFAULT, "pncclReduceConfig");
  const struct Rank self = join(rank, ranks);
  int* data = device_int(&self, 3 + rank);
  NCCL(reduce(data, data, 1, ncclInt, ncclProd, 1, self.comm, self.stream, &config));
  NCCL(reduce(data, data, 1, ncclInt, ncclSum, 0, self.comm, self.stream, NULL));
  CUDA(cuEventCreate(&config.launch_completion, CU_EVENT_DISABLE_TIMING));
  REFUSED(ncclInvalidUsage, "no event",
          reduce(data, data, 1, ncclInt, ncclSum, 0, self.comm, self.stream, &config));
  CHECK(read_int(&self, data) == (rank == 0 ? 15 : 12));
  NCCL(ncclCommDestroy(self.comm));
}

void test_configured(void) { run_processes(2, call_with_a_config); }
