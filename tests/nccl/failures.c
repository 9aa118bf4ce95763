// Whatever goes wrong, every stream goes on, and every rank hears of it.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cases.h"
#include "harness.h"

/// Ferrule's own limit for a silent peer. A death must be noticed without it.
enum { peer_timeout_seconds = 10 };

static int victim;
static bool waits_for_message;

static void lose_a_rank(int rank, int ranks) {
  enum { count = 1 << 16 };
  const struct Rank self = join(rank, ranks);
  int* data = allocate(&self, count * sizeof(int));
  if (rank == victim) {
    shared->victim = rank + 1;
    AWAIT(shared->flag == ranks - 1);
    raise(SIGKILL);
  }
  for (int turn = 0; turn < 3; ++turn) {
    NCCL(waits_for_message
             ? ncclRecv(data, count, ncclInt, victim, self.comm, self.stream)
             : ncclAllReduce(data, data, count, ncclInt, ncclSum, self.comm, self.stream));
  }
  ++shared->flag;
  AWAIT(shared->has_exited[victim]);
  const time_t death = time(NULL);
  CUDA(cuStreamSynchronize(self.stream));
  CHECK(time(NULL) - death < peer_timeout_seconds);
  EXPECT(ncclRemoteError, state_of(self.comm));
  EXPECT(ncclRemoteError, ncclBcast(data, 1, ncclInt, 1, self.comm, self.stream));
  EXPECT(ncclRemoteError, state_of(self.comm));

  ncclComm_t made;
  NCCL(ncclCommShrink(self.comm, &victim, 1, &made, NULL, NCCL_SHRINK_ABORT));
  NCCL(ncclCommAbort(self.comm));
  const struct Rank rest = within(&self, made);
  CHECK(rest.ranks == ranks - 1 && rest.rank == rank - (rank > victim));
  CHECK(sum_of(&rest, 1 << rank) == (1 << ranks) - 1 - (1 << victim));
  NCCL(ncclCommDestroy(made));
}

/// Under NCCL this program would hang, so it never asks whether its result is good.
static void never_ask(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  int* data = device_int(&self, 1);
  meet_others(ranks);
  if (rank == 1) {
    shared->victim = rank + 1;
    raise(SIGKILL);
  }
  char text[4096] = "";
  FILE* log = tmpfile();
  const int saved = dup(STDERR_FILENO);
  CHECK(log != NULL && dup2(fileno(log), STDERR_FILENO) >= 0);
  NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, self.comm, self.stream));
  NCCL(ncclCommDestroy(self.comm));
  dup2(saved, STDERR_FILENO);
  CHECK(pread(fileno(log), text, sizeof(text) - 1, 0) > 0);
  CHECK(strstr(text, "its output is undefined") != NULL);
  fclose(log);
}

void test_killed(void) {
  run_processes(2, never_ask);
  for (victim = 0; victim <= 1; ++victim) {
    for (int turn = 0; turn < 3; ++turn) {
      waits_for_message = turn == 2;
      run_processes(turn == 0 ? 2 : 4, lose_a_rank);
    }
  }
}

static void* abort_once_made(void* place) {
  ncclComm_t comm;
  AWAIT((comm = __atomic_load_n((ncclComm_t*)place, __ATOMIC_ACQUIRE)) != NULL);
  NCCL(ncclCommAbort(comm));
  return NULL;
}

static pthread_t start_thread(void* (*body)(void*), void* argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, argument) == 0);
  return thread;
}

/// The second rank never comes.
static void abort_an_init(int rank, int ranks) {
  struct Rank self = open_device(rank, ranks, 0);
  const pthread_t thread = start_thread(abort_once_made, &self.comm);
  REFUSED(ncclInvalidUsage, "aborted", ncclCommInitRank(&self.comm, 2, shared_id(0), 0));
  pthread_join(thread, NULL);
  CHECK(self.comm == NULL);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  EXPECT(ncclInProgress, ncclCommInitRankConfig(&self.comm, 2, shared_id(0), 1, &config));
  NCCL(ncclCommAbort(self.comm));
}

/// Rank 1 aborts calls that rank 2 never makes, while its main thread waits for the stream.
static void abort_a_call(int rank, int ranks) {
  struct Rank self = join(rank, ranks);
  int* data = device_int(&self, 1);
  for (int turn = 0; turn < 5 && rank != 2; ++turn) {
    NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, self.comm, self.stream));
  }
  CHECK(rank == 2 || cuStreamQuery(self.stream) == CUDA_ERROR_NOT_READY);
  meet_others(ranks);
  if (rank == 1) {
    const pthread_t thread = start_thread(abort_once_made, &self.comm);
    CUDA(cuStreamSynchronize(self.stream));
    pthread_join(thread, NULL);
  } else if (rank == 0) {
    CUDA(cuStreamSynchronize(self.stream));
    EXPECT(ncclRemoteError, state_of(self.comm));
  }
  meet_others(ranks);
  if (rank != 1) NCCL(ncclCommDestroy(self.comm));
}

static void revoke_a_call(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  int* data = device_int(&self, 1);
  NCCL(ncclRecv(data, 1, ncclInt, 1 - rank, self.comm, self.stream));
  meet_others(ranks);
  NCCL(ncclCommRevoke(self.comm, NCCL_REVOKE_DEFAULT));
  CUDA(cuStreamSynchronize(self.stream));
  NCCL(state_of(self.comm));
  REFUSED(ncclInvalidUsage, "revoked", ncclBcast(data, 1, ncclInt, 0, self.comm, self.stream));
  NCCL(ncclCommDestroy(self.comm));
}

/// Rank 1 never calls the split.
static void abort_a_split(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  meet_others(ranks);
  if (rank == 0) {
    ncclComm_t part = NULL;
    const pthread_t thread = start_thread(abort_once_made, &part);
    REFUSED(ncclInvalidUsage, "aborted", ncclCommSplit(self.comm, 0, 0, &part, NULL));
    pthread_join(thread, NULL);
  }
  meet_others(ranks);
  NCCL(ncclCommAbort(self.comm));
}

/// Leaving in good order needs the master, which is frozen with rank 0.
static void abort_beside_a_frozen_rank(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  meet_others(ranks);
  if (rank == 0) {
    shared->victim = rank + 1;
    shared->flag = getpid();
    for (;;) pause();
  }
  AWAIT(shared->flag != 0);
  CHECK(kill(shared->flag, SIGSTOP) == 0);
  const time_t start = time(NULL);
  NCCL(ncclCommAbort(self.comm));
  CHECK(time(NULL) - start < peer_timeout_seconds / 2);
  CHECK(kill(shared->flag, SIGKILL) == 0);
}

void test_abort(void) {
  run_processes(2, abort_beside_a_frozen_rank);
  run_processes(1, abort_an_init);
  run_processes(3, abort_a_call);
  run_processes(2, revoke_a_call);
  run_processes(2, abort_a_split);
}

/// Rank 2 has no part in the message that fails, and must not wait for ever for the other two.
static void send_another_size(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  int* data = allocate(&self, 2 * sizeof(int));
  if (rank == 0) NCCL(ncclSend(data, 1, ncclInt, 1, self.comm, self.stream));
  if (rank == 2) NCCL(ncclRecv(data, 1, ncclInt, 1, self.comm, self.stream));
  meet_others(ranks);
  if (rank == 1) NCCL(ncclRecv(data, 2, ncclInt, 0, self.comm, self.stream));
  if (rank < 2) CUDA(cuStreamSynchronize(self.stream));
  meet_others(ranks);
  AWAIT(state_of(self.comm) != ncclSuccess);
  EXPECT(rank == 2 ? ncclRemoteError : ncclInvalidUsage, state_of(self.comm));
  CHECK(rank == 2 || last_error_says("the sender passed 4 x uint8"));
  CUDA(cuStreamSynchronize(self.stream));
  meet_others(ranks);
  NCCL(ncclCommDestroy(self.comm));
}

static void claim_the_same_rank(int rank, int ranks) {
  struct Rank self = open_device(rank, ranks, rank);
  REFUSED(ncclInvalidUsage, "both given the number 1",
          ncclCommInitRank(&self.comm, ranks, shared_id(rank), 1));
  CHECK(self.comm == NULL);
  meet_others(ranks);
}

/// The first rank of the group waits for the second, which fails before it has met anyone.
static void fail_the_second_init(int rank, int ranks) {
  open_device(rank, ranks, 0);
  ncclComm_t pair[2];
  NCCL(ncclGroupStart());
  NCCL(ncclCommInitRank(&pair[0], 2, shared_id(0), 0));
  setenv("FERRULE_NCCL_OPTIONS", "streams=1000", 1);
  NCCL(ncclCommInitRank(&pair[1], 2, shared->id, 1));
  REFUSED(ncclInvalidArgument, "`streams` is 1000", ncclGroupEnd());
  CHECK(pair[0] == NULL && pair[1] == NULL);
}

void test_mismatch(void) {
  run_processes(1, fail_the_second_init);
  run_processes(3, send_another_size);
  run_processes(2, claim_the_same_rank);
}

static void* free_memory(void* memory) {
  NCCL(ncclMemFree(memory));
  return NULL;
}

static void* call_behind_the_free(void* argument) {
  const struct Rank* self = argument;
  void* data = (void*)self->context;  // Any address will do, since the driver is asked about it.
  EXPECT(ncclInvalidArgument, ncclBcast(data, 1, ncclInt, 0, self->comm, self->stream));
  return NULL;
}

/// A free holds the driver until the stream goes on, and a call waits behind it. A watchdog must
/// still be able to ask and to abort.
static void watch_a_stuck_driver(int rank, int ranks) {
  struct Rank self = join(rank, ranks);
  if (rank == 1) {
    int* data = device_int(&self, 1);
    int* spare = device_int(&self, 1);
    mock()->blocking_calls = 1;
    NCCL(ncclRecv(data, 1, ncclInt, 0, self.comm, self.stream));
    const pthread_t freeing = start_thread(free_memory, spare);
    AWAIT(mock()->blocked_calls == 1);
    const pthread_t calling = start_thread(call_behind_the_free, &self);
    AWAIT(mock()->blocked_calls == 2);
    NCCL(state_of(self.comm));
    NCCL(ncclCommAbort(self.comm));
    pthread_join(freeing, NULL);
    pthread_join(calling, NULL);
  }
  meet_others(ranks);
  if (rank == 0) NCCL(ncclCommDestroy(self.comm));
}

void test_stuck_driver(void) { run_processes(2, watch_a_stuck_driver); }
