/* Sets the fields of the four options structs, and sees the library act on them. A field whose
 * effect is hard to see gets a value that the library refuses by name. */
#include "checks.h"

static const char secret[] = "the secret of this test";

/* A library whose structs have grown must not write past those of an older program. */
#define INIT(kind, result)                                           \
  do {                                                               \
    struct {                                                         \
      ferrule_##kind##_options options;                              \
      unsigned char fence[64];                                       \
    } fenced;                                                        \
    memset(&fenced, 0xa5, sizeof fenced);                            \
    ferrule_##kind##_options_init(&fenced.options, sizeof(result));  \
    for (int at = 0; at < 64; ++at) CHECK(fenced.fence[at] == 0xa5); \
    CHECK(fenced.options.struct_size == sizeof(result));             \
    (result) = fenced.options;                                       \
  } while (0)

#define MASTER_REFUSES(field, value, words)                                    \
  do {                                                                         \
    ferrule_master_options changed;                                            \
    INIT(master, changed);                                                     \
    changed.listen = "127.0.0.1:0";                                            \
    changed.field = value;                                                     \
    ferrule_master* none = NULL;                                               \
    CHECK(ferrule_master_start(&changed, &none) != FERRULE_OK && says(words)); \
  } while (0)

#define JOIN_FAILS(field, value, status, words)                      \
  do {                                                               \
    ferrule_join_options changed = good;                             \
    changed.field = value;                                           \
    ferrule_communicator* none = NULL;                               \
    CHECK(ferrule_join(&changed, &none) == (status) && says(words)); \
  } while (0)
#define JOIN_REFUSES(field, value, words) JOIN_FAILS(field, value, FERRULE_INVALID_ARGUMENT, words)

/* A copy of a struct need not keep its padding, so no later field may lie there. This fills the
 * padding behind `last`, the offset of a byte with which the first release's fields ended. */
static void spoil_padding(void* options, size_t last) {
  for (size_t at = last + 1; at % sizeof(size_t) != 0; ++at) ((unsigned char*)options)[at] = 0xa5;
}

static bool is_set(void* flag) { return *(bool*)flag; }

static void check_defaults(void) {
  ferrule_master_options master;
  INIT(master, master);
  CHECK(!master.listen && master.founding_delay == 0 && !master.secret && !master.secret_file);
  CHECK(!master.allow_minority && !master.insecure && !master.debug);
  ferrule_join_options join;
  INIT(join, join);
  CHECK(join.min_peers == 1 && join.reactors == 1 && join.streams == 0 && join.port == 48149);
  CHECK(join.connect_timeout == 3000 && join.join_timeout == 1800000 && join.peer_timeout == 10000);
  CHECK(join.master_timeout == 300000 && join.call_timeout == 1800000);
  CHECK(join.max_in_flight_bytes == 512 << 20 && join.encrypt && !join.checksums && !join.debug);
  ferrule_call_options call;
  INIT(call, call);
  CHECK(call.scale == 1 && call.timeout == 0 && call.restore && call.codec == FERRULE_CODEC_NONE);
  ferrule_sync_options sync;
  INIT(sync, sync);
  CHECK(sync.timeout == 0 && !sync.stream && sync.strategy == FERRULE_SYNC_POPULAR);
}

static void check_join_refusals(ferrule_join_options good) {
  const int no_core = -5;
  good.group = "nobody comes";
  JOIN_REFUSES(master, "127.0.0.1:99999", "99999");
  JOIN_REFUSES(min_peers, 0, "`min_peers`");
  JOIN_REFUSES(group, "a\nb", "`group`");
  JOIN_REFUSES(name, "a\nb", "`name`");
  JOIN_REFUSES(site, "a\nb", "`site`");
  JOIN_REFUSES(connect_timeout, -7, "-7 ms");
  JOIN_REFUSES(peer_timeout, 1, "`peer_timeout` is 1 ms");
  JOIN_REFUSES(master_timeout, 1, "`master_timeout`");
  JOIN_REFUSES(call_timeout, 1, "`call_timeout`");
  JOIN_REFUSES(interface, "nowhere0", "`interface`");
  JOIN_REFUSES(advertise, "no address", "`advertise`");
  JOIN_REFUSES(backup, "no address", "`backup`");
  JOIN_REFUSES(advertise_backup, "no address", "`advertise_backup`");
  JOIN_REFUSES(streams, 100000, "`streams` is 100000");
  JOIN_REFUSES(reactors, 0, "`reactors` is 0");
  JOIN_REFUSES(cores, &no_core, "no core -5");
  JOIN_FAILS(join_timeout, 200, FERRULE_TIMEOUT, "min_peers");
  JOIN_FAILS(secret, "the secret of another run", FERRULE_PROTOCOL, "secret");
  bool interrupted = true;
  good.interrupt_context = &interrupted;
  JOIN_FAILS(interrupt, is_set, FERRULE_OUTCOME_UNKNOWN, "interrupted");
  good.secret = NULL;
  JOIN_REFUSES(secret_file, "/no/such/secret", "/no/such/secret");
}

static void check_call_options(ferrule_communicator* comm, int rank) {
  /* With 16 levels from 0 to 15, the nearest to 0.25 is 0, and the residual keeps the rest. */
  float values[256] = {0, 15, 0.25F};
  float residual[256] = {0};
  float gathered[512];
  ferrule_call_options options;
  INIT(call, options);
  options.codec = FERRULE_CODEC_INT4;
  options.residual = floats(residual, 256);
  spoil_padding(&options, offsetof(ferrule_call_options, restore));
  DONE(ferrule_all_gather(comm, floats(values, 256), floats(gathered, 512), NULL, 0, &options));
  CHECK(gathered[1] == 15 && gathered[2] == 0 && residual[2] == 0.25F);

  for (int at = 2; at < 256; ++at) values[at] = 0.25F;
  options.residual = floats(NULL, 0);
  options.rounding = FERRULE_ROUNDING_STOCHASTIC;
  DONE(ferrule_all_gather(comm, floats(values, 256), floats(gathered, 512), NULL, 0, &options));
  int rounded_up = 0;
  for (int at = 2; at < 256; ++at) rounded_up += gathered[at] == 1;
  CHECK(rounded_up > 16 && rounded_up < 128);

  const ferrule_buffer one = floats(values + 1, 1);
  INIT(call, options);
  options.scale = rank + 2;
  options.on_peer_loss = FERRULE_ON_PEER_LOSS_RETRY;
  DONE(ferrule_all_reduce(comm, one, one, FERRULE_PREMUL_SUM, &options));
  CHECK(values[1] == 75);
  options.restore = false;
  CHECK(ferrule_wait(ferrule_all_reduce(comm, one, one, FERRULE_SUM, &options), NULL) ==
            FERRULE_INVALID_ARGUMENT &&
        says("restore"));

  INIT(call, options);
  options.timeout = 20;
  ferrule_pending* unanswered = ferrule_receive(comm, one, 1 - rank, 7, &options);
  CHECK(ferrule_ready_within(unanswered, 30000));
  CHECK(ferrule_wait(unanswered, NULL) == FERRULE_TIMEOUT);
}

/* The higher revision would win, were its holder standing for election. */
static void check_sync_options(ferrule_communicator* comm, int rank) {
  float weight = (float)rank;
  const ferrule_tensor tensor = {"weight", floats(&weight, 1), false};
  ferrule_state* state = NULL;
  OK(ferrule_state_create(&tensor, 1, 5 + rank, &state));
  ferrule_sync_options options;
  INIT(sync, options);
  options.timeout = 30000;
  options.strategy = rank == 0 ? FERRULE_SYNC_SEND_ONLY : FERRULE_SYNC_RECEIVE_ONLY;
  OK(ferrule_sync(comm, state, &options, NULL));
  CHECK(weight == 0 && ferrule_state_revision(state) == 5);
  ferrule_state_destroy(state);
}

static void run_peer(const char* master, int rank) {
  ferrule_join_options options = pair_options(master, rank);
  options.secret = secret;
  if (rank == 0) check_join_refusals(options);

  options.rank_key = -rank;
  options.engine = FERRULE_ENGINE_EPOLL;
  options.transport = FERRULE_TRANSPORT_TCP;
  options.algorithm = FERRULE_ALGORITHM_RING;
  options.zero_copy = FERRULE_ZERO_COPY_NEVER;
  options.max_in_flight_bytes = 64 << 20;
  options.encrypt = false;
  options.checksums = true;
  spoil_padding(&options, offsetof(ferrule_join_options, debug));
  ferrule_communicator* comm = NULL;
  OK(ferrule_join(&options, &comm));
  CHECK(ferrule_rank(comm) == 1 - rank);
  check_call_options(comm, 1 - rank);
  check_sync_options(comm, 1 - rank);
  const ferrule_statistics* statistics = NULL;
  OK(ferrule_get_statistics(comm, &statistics));
  CHECK(statistics->engine == FERRULE_ENGINE_EPOLL && statistics->shared_memory_bytes == 0);
  ferrule_free(statistics);
  ferrule_communicator_destroy(comm);
}

int main(void) {
  check_defaults();
  ferrule_master_options options;
  INIT(master, options);
  options.listen = "127.0.0.1:0";
  options.secret = secret;
  options.founding_delay = 10;
  spoil_padding(&options, offsetof(ferrule_master_options, debug));
  run_pair(&options, run_peer);
  MASTER_REFUSES(listen, "127.0.0.1:99999", "99999");
  MASTER_REFUSES(secret, "short", "fewer than 16");
  MASTER_REFUSES(secret_file, "/no/such/secret", "/no/such/secret");
  return 0;
}
