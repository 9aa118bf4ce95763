// The order of calls on a stream, groups of messages, and streams that are being captured.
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

/// Ferrule takes 4,096 unfinished sends, and a program that runs further ahead must wait, not fail.
/// One stream could not hold that many.
static void send_far_ahead(int rank, int ranks) {
  enum { streams = 32, count = 4200 };
  static int values[count];
  const struct Rank self = join(rank, ranks);
  for (int index = 0; index < count; ++index) values[index] = rank == 0 ? index : -1;
  int* data = allocate(&self, sizeof(values));
  upload(&self, data, values, sizeof(values));
  if (rank == 0) {
    mock()->one_queue = 0;
    CUstream lanes[streams];
    for (int lane = 0; lane < streams; ++lane) CUDA(cuStreamCreate(&lanes[lane], 0));
    for (int index = 0; index < count; ++index, ++shared->flag) {
      NCCL(ncclSend(data + index, 1, ncclInt, 1, self.comm, lanes[index % streams]));
    }
  } else {
    AWAIT(shared->flag >= 4096);
    CHECK(shared->flag == 4096);
    for (int index = 0; index < count; ++index) {
      NCCL(ncclRecv(data + index, 1, ncclInt, 0, self.comm, self.stream));
    }
  }
  NCCL(ncclCommFinalize(self.comm));
  download(&self, values, data, sizeof(values));
  for (int index = 0; index < count; ++index) CHECK(values[index] == index);
  NCCL(ncclCommDestroy(self.comm));
}

void test_many_sends(void) { run_processes(2, send_far_ahead); }

static void exchange_without_pinning(int rank, int ranks) {
  mock()->refuse_pinning = 1;
  exchange_messages(rank, ranks);
  CHECK(mock()->pageable_copies > 0);
}

void test_no_pinning(void) { run_processes(3, exchange_without_pinning); }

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
