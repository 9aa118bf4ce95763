// The order of calls on a stream, groups of messages, and calls that are refused.
#include <stdlib.h>
#include <string.h>

#include "cases.h"
#include "harness.h"

/// No call here is waited for, and each reads what the one before it wrote.
static void queue_on_one_buffer(int rank, int ranks) {
  enum { count = 60000, rounds = 12 };
  static unsigned values[count];
  const struct Rank self = join(rank, ranks);
  for (unsigned index = 0; index < count; ++index) values[index] = index + rank;
  unsigned* data = allocate(&self, sizeof(values));
  upload(&self, data, values, sizeof(values));
  int* scalar = device_int(&self, 1);
  ncclRedOp_t weighted;
  NCCL(ncclRedOpCreatePreMulSum(&weighted, scalar, ncclUint32, ncclScalarDevice, self.comm));

  // The others make all their calls before rank 0 makes any, so no call can have blocked.
  if (rank == 0) AWAIT(shared->flag == ranks - 1);
  unsigned* own = data + rank * (count / ranks);
  for (int round = 0; round < rounds; ++round) {
    NCCL(ncclAllReduce(scalar, scalar, 1, ncclUint32, ncclSum, self.comm, self.stream));
    NCCL(ncclReduceScatter(data, own, count / ranks, ncclUint32, weighted, self.comm, self.stream));
    NCCL(ncclAllGather(own, data, count / ranks, ncclUint32, self.comm, self.stream));
  }
  if (rank != 0) ++shared->flag;
  NCCL(ncclCommFinalize(self.comm));
  CUDA(cuStreamQuery(self.stream));

  download(&self, values, data, sizeof(values));
  for (unsigned index = 0; index < count; ++index) {
    unsigned factor = ranks;
    unsigned expected = factor * (ranks * index + ranks * (ranks - 1) / 2);
    for (int round = 1; round < rounds; ++round) expected *= ranks * (factor *= ranks);
    CHECK(values[index] == expected);
  }
  REFUSED(ncclInvalidUsage, "finalized", ncclBcast(data, 1, ncclInt, 0, self.comm, self.stream));
  NCCL(ncclCommDestroy(self.comm));
}

void test_queued(void) { run_processes(3, queue_on_one_buffer); }

static void exchange_messages(int rank, int ranks) {
  enum { count = 70001 };
  static int values[max_ranks][count];
  const struct Rank self = join(rank, ranks);
  int* out = allocate(&self, sizeof(values));
  int* in = allocate(&self, sizeof(values));
  for (int peer = 0; peer < ranks; ++peer) {
    for (int index = 0; index < count; ++index) values[peer][index] = index * 16 + rank * 4 + peer;
  }
  upload(&self, out, values, sizeof(values));

  // Every rank sends first, to itself too. Two messages of a pair match in order, and by their
  // bytes.
  NCCL(ncclGroupStart());
  for (int peer = 0; peer < ranks; ++peer) {
    NCCL(ncclGroupStart());
    NCCL(ncclSend(out + peer * count, 1, ncclInt, peer, self.comm, self.stream));
    NCCL(ncclSend(NULL, 0, ncclInt, peer, self.comm, self.stream));
    NCCL(ncclSend(out + peer * count + 1, count - 1, ncclInt, peer, self.comm, self.stream));
    NCCL(ncclGroupEnd());
  }
  CUDA(cuStreamQuery(self.stream));  // Only the outermost group starts anything.
  for (int peer = 0; peer < ranks; ++peer) {
    NCCL(ncclRecv(in + peer * count, sizeof(int), ncclChar, peer, self.comm, self.stream));
    NCCL(ncclRecv(NULL, 0, ncclInt, peer, self.comm, self.stream));
    NCCL(ncclRecv(in + peer * count + 1, count - 1, ncclInt, peer, self.comm, self.stream));
  }
  NCCL(ncclGroupEnd());
  download(&self, values, in, sizeof(values));
  for (int peer = 0; peer < ranks; ++peer) {
    for (int index = 0; index < count; ++index) {
      CHECK(values[peer][index] == index * 16 + peer * 4 + rank);
    }
  }

  // A pipeline without groups, on the default stream.
  int* token = device_int(&self, 100 + rank);
  if (rank > 0) NCCL(ncclRecv(token, 1, ncclInt, rank - 1, self.comm, NULL));
  if (rank + 1 < ranks) NCCL(ncclSend(token, 1, ncclInt, rank + 1, self.comm, NULL));
  CUDA(cuStreamSynchronize(NULL));
  CHECK(read_int(&self, token) == 100);
  NCCL(state_of(self.comm));
  NCCL(ncclCommDestroy(self.comm));
}

void test_messages(void) {
  for (int ranks = 1; ranks <= max_ranks; ++ranks) run_processes(ranks, exchange_messages);
}

static void call_while_capturing(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  int* data = device_int(&self, 1);
  if (rank == 1) {
    CUstream captured;
    CUgraph graph;
    CUDA(cuStreamCreate(&captured, CU_STREAM_DEFAULT));
    CUDA(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    REFUSED(ncclInvalidUsage, "CUDA graph",
            ncclAllReduce(data, data, 1, ncclInt, ncclSum, self.comm, captured));
    REFUSED(ncclInvalidUsage, "CUDA graph", ncclSend(data, 1, ncclInt, 0, self.comm, NULL));
    NCCL(ncclGroupStart());
    NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclMax, self.comm, self.stream));
    NCCL(ncclSend(data, 1, ncclInt, 0, self.comm, captured));
    REFUSED(ncclInvalidUsage, "CUDA graph", ncclGroupEnd());
    CUDA(cuStreamEndCapture(captured, &graph));
    CUDA(cuGraphDestroy(graph));
  }
  CHECK(sum_of(&self, 21) == 42);
  NCCL(ncclCommDestroy(self.comm));
}

void test_capture(void) { run_processes(2, call_while_capturing); }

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
