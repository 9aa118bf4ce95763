// Every collective with every type and operator, in place and not, among 1 to 4 ranks.
#include <stdio.h>
#include <string.h>

#include "cases.h"
#include "values.h"

enum Collective {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  old_broadcast,
  all_gather,
  all_to_all,
  gather,
  scatter,
  collective_count
};

/// The largest is beyond what Ferrule sends by its ways for small calls, even in bytes.
static const size_t counts[] = {1, 7, 300, 0, 1025, 33, 9001};

enum {
  guard_bytes = 16,
  guard = 0xa5,
  /// A rank's memory has two areas of this size: for the input, and for the output.
  area_bytes = 9001 * 8 * max_ranks + 2 * guard_bytes
};

struct Trial {
  enum Collective collective;
  ncclDataType_t type;
  int op;
  bool in_place;
  size_t count;
  int root;
  unsigned seed;
};

/// Where one rank's buffers lie in its memory. One without parts is passed as a null pointer.
struct Layout {
  size_t input_parts, output_parts;
  size_t input_at, output_at;
  size_t used_bytes;
};

struct Player {
  struct Rank rank;
  char* memory;
  void* scalar;
};

static char image[2 * area_bytes];
static char outcome[2 * area_bytes];

static struct Layout layout_of(const struct Trial* trial, const struct Rank* self) {
  const size_t all = self->ranks;
  const size_t root = self->rank == trial->root;
  const size_t parts[collective_count][2] = {
      [all_reduce] = {1, 1},     [reduce] = {1, root},        [reduce_scatter] = {all, 1},
      [broadcast] = {root, 1},   [old_broadcast] = {root, 1}, [all_gather] = {1, all},
      [all_to_all] = {all, all}, [gather] = {1, root * all},  [scatter] = {root * all, 1}};
  const size_t in = parts[trial->collective][0];
  const size_t out = parts[trial->collective][1];
  const size_t part = trial->count * size_of(trial->type);
  struct Layout layout = {in, out, guard_bytes, 2 * guard_bytes + in * part};
  layout.used_bytes = layout.output_at + out * part + guard_bytes;
  if (trial->in_place) {
    layout.input_at = guard_bytes + (in == 1 && out > 1 ? self->rank * part : 0);
    layout.output_at = guard_bytes + (out == 1 && in > 1 ? self->rank * part : 0);
  }
  return layout;
}

static void draw_image(const struct Trial* trial, const struct Rank* self, struct Layout layout) {
  memset(image, guard, layout.used_bytes);
  for (size_t index = 0; index < layout.input_parts * trial->count; ++index) {
    write_input(image + layout.input_at + index * size_of(trial->type), trial->type, self->rank,
                index, trial->seed);
  }
}

static void prepare(const struct Trial* trial, const struct Player* player) {
  const struct Layout layout = layout_of(trial, &player->rank);
  draw_image(trial, &player->rank, layout);
  upload(&player->rank, player->memory, image, layout.used_bytes);
  if (trial->op != device_premul) return;
  char scalar[8] = {0};
  write_scalar(scalar, trial->type, player->rank.rank);
  upload(&player->rank, player->scalar, scalar, sizeof(scalar));
}

static ncclResult_t call(const struct Trial* trial, const struct Player* player, ncclRedOp_t op) {
  const struct Layout layout = layout_of(trial, &player->rank);
  const void* in = layout.input_parts > 0 ? player->memory + layout.input_at : NULL;
  void* out = layout.output_parts > 0 ? player->memory + layout.output_at : NULL;
  const size_t count = trial->count;
  const ncclDataType_t type = trial->type;
  ncclComm_t comm = player->rank.comm;
  CUstream stream = player->rank.stream;
  switch (trial->collective) {
    case all_reduce:
      return ncclAllReduce(in, out, count, type, op, comm, stream);
    case reduce:
      return ncclReduce(in, out, count, type, op, trial->root, comm, stream);
    case reduce_scatter:
      return ncclReduceScatter(in, out, count, type, op, comm, stream);
    case broadcast:
      return ncclBroadcast(in, out, count, type, trial->root, comm, stream);
    case old_broadcast:
      return ncclBcast(out, count, type, trial->root, comm, stream);
    case all_gather:
      return ncclAllGather(in, out, count, type, comm, stream);
    case all_to_all:
      return ncclAlltoAll(in, out, count, type, comm, stream);
    case gather:
      return ncclGather(in, out, count, type, trial->root, comm, stream);
    default:
      return ncclScatter(in, out, count, type, trial->root, comm, stream);
  }
}

static void start(const struct Trial* trial, const struct Player* player) {
  if (trial->op < ncclNumOps) {
    NCCL(call(trial, player, (ncclRedOp_t)trial->op));
    return;
  }
  char scalar[8];
  write_scalar(scalar, trial->type, player->rank.rank);
  const bool on_host = trial->op == host_premul;
  ncclRedOp_t op;
  NCCL(ncclRedOpCreatePreMulSum(&op, on_host ? scalar : player->scalar, trial->type,
                                on_host ? ncclScalarHostImmediate : ncclScalarDevice,
                                player->rank.comm));
  // Neither the host's scalar nor the operator need last until the call runs.
  memset(scalar, 0, sizeof(scalar));
  NCCL(call(trial, player, op));
  NCCL(ncclRedOpDestroy(op, player->rank.comm));
}

static bool is_right(const struct Trial* trial, const struct Rank* self, size_t index,
                     const char* element) {
  const enum Collective kind = trial->collective;
  const bool takes_own_part = kind == reduce_scatter || kind == all_to_all || kind == scatter;
  const size_t source = index % trial->count + (takes_own_part ? self->rank * trial->count : 0);
  if (kind <= reduce_scatter) {
    return is_reduction(element, trial->type, trial->op, self->ranks, source, trial->seed);
  }
  const bool comes_from_all = kind == all_gather || kind == all_to_all || kind == gather;
  const int sender = comes_from_all ? (int)(index / trial->count) : trial->root;
  char expected[8];
  write_input(expected, trial->type, sender, source, trial->seed);
  return memcmp(element, expected, size_of(trial->type)) == 0;
}

static void verify(const struct Trial* trial, const struct Player* player) {
  const struct Rank* self = &player->rank;
  const struct Layout layout = layout_of(trial, self);
  download(self, outcome, player->memory, layout.used_bytes);
  NCCL(state_of(self->comm));
  const size_t element = size_of(trial->type);
  const size_t elements = layout.output_parts * trial->count;
  for (size_t index = 0; index < elements; ++index) {
    CHECK(is_right(trial, self, index, outcome + layout.output_at + index * element));
  }
  // Nothing but the output may have changed.
  draw_image(trial, self, layout);
  memcpy(image + layout.output_at, outcome + layout.output_at, elements * element);
  CHECK(memcmp(image, outcome, layout.used_bytes) == 0);
}

static void play(const struct Trial* trial, const struct Player* players, int count) {
  snprintf(activity, sizeof(activity), "collective %d, type %d, op %d, count %zu%s, %d ranks",
           trial->collective, trial->type, trial->op, trial->count,
           trial->in_place ? ", in place" : "", players->rank.ranks);
  for (int index = 0; index < count; ++index) prepare(trial, &players[index]);
  if (count > 1) NCCL(ncclGroupStart());
  for (int index = 0; index < count; ++index) start(trial, &players[index]);
  if (count > 1) NCCL(ncclGroupEnd());
  for (int index = 0; index < count; ++index) verify(trial, &players[index]);
}

/// Each combination takes its turn at being in place, and the next number of ranks gives it the
/// other.
static void sweep(const struct Rank* ranks, int count) {
  struct Player players[max_ranks];
  for (int index = 0; index < count; ++index) {
    const struct Rank* rank = &ranks[index];
    players[index] = (struct Player){*rank, allocate(rank, sizeof(image)), allocate(rank, 8)};
  }
  unsigned turn = 0;
  for (int kind = 0; kind < collective_count; ++kind) {
    for (int op = 0; op < (kind <= reduce_scatter ? operator_count : 1); ++op) {
      for (int type = 0; type < ncclNumTypes; ++type) {
        struct Trial trial = {kind, type, op,
                              kind == old_broadcast || (type + op + ranks->ranks) % 2};
        // A call without elements checks no value, so the combination gets another.
        do {
          trial.seed = ++turn;
          trial.count = counts[(turn + ranks->ranks) % (sizeof(counts) / sizeof(*counts))];
          trial.root = (int)(turn / 2 % ranks->ranks);
          play(&trial, players, count);
        } while (trial.count == 0);
      }
    }
  }
  for (int index = 0; index < count; ++index) {
    release(&ranks[index], players[index].memory);
    NCCL(ncclCommDestroy(ranks[index].comm));
  }
}

static void one_rank_each(int rank, int ranks) {
  const struct Rank self = join(rank, ranks);
  sweep(&self, 1);
}

void test_processes(void) {
  for (int ranks = 1; ranks <= max_ranks; ++ranks) run_processes(ranks, one_rank_each);
}

static void all_ranks_by_init_all(int unused_rank, int unused_ranks) {
  (void)unused_rank, (void)unused_ranks;
  for (int count = 1; count <= max_ranks; ++count) {
    struct Rank ranks[max_ranks];
    ncclComm_t comms[max_ranks];
    int devices[max_ranks];
    for (int rank = 0; rank < count; ++rank) {
      ranks[rank] = open_device(rank, count, count - 1 - rank);
      devices[rank] = ranks[rank].device;
    }
    NCCL(ncclCommInitAll(comms, count, devices));
    for (int rank = 0; rank < count; ++rank) {
      ranks[rank] = within(&ranks[rank], comms[rank]);
      CHECK(ranks[rank].rank == rank && ranks[rank].ranks == count);
    }
    sweep(ranks, count);
  }
}

void test_one_thread(void) { run_processes(1, all_ranks_by_init_all); }

static void all_ranks_in_a_group(int unused_rank, int unused_ranks) {
  (void)unused_rank, (void)unused_ranks;
  for (int count = 2; count <= max_ranks; ++count) {
    struct Rank ranks[max_ranks];
    ncclUniqueId id;
    NCCL(ncclGetUniqueId(&id));
    NCCL(ncclGroupStart());
    for (int rank = count - 1; rank >= 0; --rank) {
      ranks[rank] = open_device(rank, count, 0);
      NCCL(ncclCommInitRank(&ranks[rank].comm, count, id, rank));
    }
    NCCL(ncclGroupEnd());
    sweep(ranks, count);
  }
}

void test_one_device(void) { run_processes(1, all_ranks_in_a_group); }
