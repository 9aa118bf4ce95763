// Communicators that are made from others or without blocking, and what their end leaves behind.
#include <dirent.h>
#include <unistd.h>

#include "cases.h"
#include "harness.h"

static int is_blocking;

static void poll_until_ready(ncclComm_t comm) {
  AWAIT(state_of(comm) != ncclInProgress);
  NCCL(state_of(comm));
}

static void split_in_several_ways(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  ncclComm_t by_parity;
  NCCL(ncclCommSplit(self.comm, rank % 2, -rank, &by_parity, NULL));
  const struct Rank pair = within(&self, by_parity);
  CHECK(pair.ranks == 2 && pair.rank == (rank < 2));

  ncclComm_t without_first = self.comm;
  ncclComm_t copy;
  NCCL(ncclGroupStart());
  NCCL(ncclCommSplit(self.comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 1, 0, &without_first, NULL));
  NCCL(ncclCommSplit(self.comm, 1, 0, &copy, NULL));
  NCCL(ncclGroupEnd());
  const struct Rank all = within(&self, copy);
  CHECK(all.rank == rank && sum_of(&all, 1 << rank) == 15 && sum_of(&self, 1) == 4);
  NCCL(ncclCommDestroy(copy));
  NCCL(ncclCommDestroy(self.comm));
  CHECK(sum_of(&pair, 1 << rank) == (rank % 2 == 0 ? 5 : 10));
  NCCL(ncclCommDestroy(by_parity));
  if (rank == 0) {
    CHECK(without_first == NULL);
    return;
  }

  // A part needs no process outside it, not even the one that made the id.
  AWAIT(shared->has_exited[0]);
  const struct Rank rest = within(&self, without_first);
  CHECK(rest.rank == rank - 1 && sum_of(&rest, 1 << rank) == 14);
  ncclComm_t alone;
  NCCL(ncclCommSplit(without_first, rank, 0, &alone, NULL));
  const struct Rank single = within(&self, alone);
  CHECK(single.ranks == 1 && sum_of(&single, rank) == rank);
  NCCL(ncclCommDestroy(alone));
  NCCL(ncclCommDestroy(without_first));
}

static void split_from_one_thread(int unused_rank, int unused_ranks) {
  (void)unused_rank, (void)unused_ranks;
  const int devices[3] = {0};
  ncclComm_t parents[3], parts[3];
  const struct Rank self = open_device(0, 3, 0);
  NCCL(ncclCommInitAll(parents, 3, devices));
  NCCL(ncclGroupStart());
  for (int rank = 0; rank < 3; ++rank) {
    NCCL(ncclCommSplit(parents[rank], rank == 1, -rank, &parts[rank], NULL));
  }
  NCCL(ncclGroupEnd());
  NCCL(ncclGroupStart());
  for (int rank = 0; rank < 3; ++rank) {
    const struct Rank part = within(&self, parts[rank]);
    CHECK(part.rank == (rank == 0) && part.ranks == (rank == 1 ? 1 : 2));
    NCCL(ncclCommFinalize(parts[rank]));
    NCCL(ncclCommDestroy(parts[rank]));
    NCCL(ncclCommDestroy(parents[rank]));
  }
  NCCL(ncclGroupEnd());
}

/// Rank 1 takes no part in the new communicator, and exits as soon as it is told that it may.
static void exit_after_no_color(int rank, int ranks) {
  struct Rank self = open_device(rank, ranks, rank);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = is_blocking;
  const ncclResult_t started = is_blocking ? ncclSuccess : ncclInProgress;
  EXPECT(started, ncclCommInitRankConfig(&self.comm, ranks, shared_id(rank), rank, &config));
  poll_until_ready(self.comm);
  meet_others(ranks);
  // A rank that does not wait for the others has gone by the end of this.
  for (int turn = 0; turn < 400 && rank != 1 && !shared->has_exited[1]; ++turn) pause_briefly();
  ncclComm_t part;
  EXPECT(started, ncclCommSplit(self.comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, 0, &part, NULL));
  poll_until_ready(self.comm);
  if (rank == 1) return;
  const struct Rank pair = within(&self, part);
  CHECK(sum_of(&pair, 1 << rank) == 5);
}

void test_split(void) {
  for (is_blocking = 0; is_blocking <= 1; ++is_blocking) run_processes(3, exit_after_no_color);
  run_processes(4, split_in_several_ways);
  run_processes(1, split_from_one_thread);
}

static void shrink_in_good_health(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  // The ranks have taken part in different numbers of these when they come to the later ones.
  int excluded[][2] = {{0, 0}, {3, 1}, {0, 0}};
  for (int turn = 0; turn < 3; ++turn) {
    if (rank == excluded[turn][0] || rank == excluded[turn][1]) continue;
    ncclComm_t made;
    NCCL(ncclCommShrink(self.comm, excluded[turn], turn == 1 ? 2 : 1, &made, NULL,
                        NCCL_SHRINK_DEFAULT));
    const struct Rank rest = within(&self, made);
    CHECK(rest.rank == (turn == 1 ? rank / 2 : rank - 1));
    CHECK(sum_of(&rest, 1 << rank) == (turn == 1 ? 5 : 14));
    NCCL(ncclCommDestroy(made));
  }
  CHECK(sum_of(&self, 1) == 4);

  // Rank 2 never makes this call, and only the flag ends it.
  int* data = device_int(&self, 1);
  meet_others(ranks);
  if (rank != 2) {
    int late = 2;
    ncclComm_t made;
    NCCL(ncclBcast(data, 1, ncclInt, late, self.comm, self.stream));
    ++shared->flag;
    AWAIT(shared->flag == 3);
    NCCL(ncclCommShrink(self.comm, &late, 1, &made, NULL, NCCL_SHRINK_ABORT));
    NCCL(state_of(self.comm));
    const struct Rank rest = within(&self, made);
    CHECK(sum_of(&rest, 1 << rank) == 11);
    NCCL(ncclCommDestroy(made));
  }
  meet_others(ranks);
  NCCL(ncclCommAbort(self.comm));
}

void test_shrink(void) { run_processes(4, shrink_in_good_health); }

static void never_block(int rank, int ranks) {
  struct Rank self = open_device(rank, ranks, rank);
  ncclUniqueId ids[2] = {shared_id(rank)};
  ids[1] = ids[0];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  int* data = device_int(&self, 5);
  if (rank == 1) AWAIT(shared->flag == 1);
  EXPECT(ncclInProgress, ncclCommInitRankScalable(&self.comm, ranks, rank, 2, ids, &config));
  if (rank == 0) {
    EXPECT(ncclInProgress, state_of(self.comm));
    REFUSED(ncclInvalidArgument, "still being made",
            ncclBcast(data, 1, ncclInt, 0, self.comm, NULL));
    shared->flag = 1;
  }
  poll_until_ready(self.comm);

  ncclComm_t copy;
  if (rank == 1) AWAIT(shared->flag == 2);
  EXPECT(ncclInProgress, ncclCommSplit(self.comm, 0, 0, &copy, NULL));
  if (rank == 0) {
    EXPECT(ncclInProgress, state_of(self.comm));
    shared->flag = 2;
  }
  poll_until_ready(self.comm);
  NCCL(state_of(copy));  // PyTorch polls only the parent.

  if (rank == 1) AWAIT(shared->flag == 3);
  NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, copy, self.stream));
  EXPECT(ncclInProgress, ncclCommFinalize(copy));
  if (rank == 0) {
    EXPECT(ncclInProgress, state_of(copy));
    shared->flag = 3;
  }
  poll_until_ready(copy);
  CHECK(read_int(&self, data) == 10);
  NCCL(ncclCommDestroy(copy));
  NCCL(ncclCommDestroy(self.comm));
}

void test_nonblocking(void) { run_processes(2, never_block); }

static ncclResult_t (*leave)(ncclComm_t);

/// Ranks 2 and 3 exchange messages while rank 0, which has the master, and then rank 1 leave.
static void leave_one_by_one(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  CHECK(sum_of(&self, 1) == 4);
  if (rank < 2) {
    AWAIT(shared->flag == rank);
    NCCL(leave(self.comm));
    ++shared->flag;
    return;
  }
  int* out = device_int(&self, 0);
  int* in = device_int(&self, 0);
  for (int seen = 0, told = 0; seen + told < 2;) {
    seen = shared->has_exited[1];
    upload(&self, out, &seen, sizeof(int));
    NCCL(ncclGroupStart());
    NCCL(ncclSend(out, 1, ncclInt, 5 - rank, self.comm, self.stream));
    NCCL(ncclRecv(in, 1, ncclInt, 5 - rank, self.comm, self.stream));
    NCCL(ncclGroupEnd());
    told = read_int(&self, in);
    NCCL(state_of(self.comm));
  }
  NCCL(ncclCommDestroy(self.comm));
}

/// The other ranks may be in the middle of the last call when the first one exits.
static void exit_without_destroying(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  CHECK(sum_of(&self, rank) == 6);
}

void test_leaving(void) {
  leave = ncclCommDestroy;
  run_processes(4, leave_one_by_one);
  leave = ncclCommAbort;  // Many programs end in this way when all has gone well.
  run_processes(4, leave_one_by_one);
  run_processes(4, exit_without_destroying);
}

static int count_entries(const char* path) {
  DIR* folder = opendir(path);
  CHECK(folder != NULL);
  int count = 0;
  while (readdir(folder) != NULL) ++count;
  closedir(folder);
  return count;
}

static void make_and_destroy_many(int rank, int ranks) {
  struct Rank self = open_device(rank, ranks, count_devices() - 1);
  int threads = 0;
  int descriptors = 0;
  for (int turn = 0; turn < 8; ++turn) {
    if (rank == 0) NCCL(ncclGetUniqueId(&shared->id));
    meet_others(ranks);
    NCCL(ncclCommInitRank(&self.comm, ranks, shared->id, rank));
    CHECK(sum_of(&self, 1) == ranks);
    meet_others(ranks);
    NCCL(turn % 2 == 0 ? ncclCommDestroy(self.comm) : ncclCommAbort(self.comm));
    meet_others(ranks);
    if (turn > 0) continue;
    threads = count_entries("/proc/self/task");
    descriptors = count_entries("/proc/self/fd");
  }
  AWAIT(count_entries("/proc/self/task") <= threads);
  AWAIT(count_entries("/proc/self/fd") <= descriptors);
  for (int device = 0; device < self.device; ++device) {
    unsigned flags = 0;
    int has_context = 1;
    CUDA(cuDevicePrimaryCtxGetState(device, &flags, &has_context));
    CHECK(!has_context);
  }
}

void test_resources(void) { run_processes(2, make_and_destroy_many); }
