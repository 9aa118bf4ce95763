/* Reads every field of every record that the library hands out, in a run whose values are known. */
#include "checks.h"

enum { count = 1 << 20, bytes = count * sizeof(float) };

static float values[count];
static const char* const names[] = {"first", "second"};
static const char* const sites[] = {"east", "west"};

static void check_peer(const ferrule_peer* peer, int rank) {
  CHECK(peer->id != 0 && !strcmp(peer->name, names[rank]) && !strcmp(peer->site, sites[rank]));
}

static void check_members(const ferrule_members* members) {
  CHECK(members->count == 2 && members->peers[0]->id != members->peers[1]->id);
  for (int rank = 0; rank < 2; ++rank) check_peer(members->peers[rank], rank);
}

/* Returns the epoch. */
static uint64_t check_reports(ferrule_communicator* comm, int rank) {
  const ferrule_buffer all = floats(values, count);
  const ferrule_report* report = NULL;
  OK(ferrule_wait(ferrule_broadcast(comm, all, all, 0, NULL), &report));
  check_members(report->contributors);
  CHECK(report->bytes_sent == (rank == 0 ? bytes : 0));
  CHECK(report->bytes_received == (rank == 0 ? 0 : bytes));
  CHECK(report->waiting == 0 && report->attempts == 1 && report->source == -1);
  const uint64_t epoch = report->epoch;
  ferrule_free(report);

  ferrule_pending* sent = ferrule_send(comm, floats(values, 1), 1 - rank, 7, NULL);
  OK(ferrule_wait(ferrule_receive(comm, floats(values + 1, 1), FERRULE_ANY_RANK, 7, NULL),
                  &report));
  CHECK(report->source == 1 - rank);
  ferrule_free(report);
  DONE(sent);
  return epoch;
}

static void check_sync_report(ferrule_communicator* comm, int rank) {
  float weights[3] = {(float)rank};
  float own = (float)rank;
  const ferrule_tensor tensors[] = {{"own", floats(&own, 1), true},
                                    {"weights", floats(weights, 3), false}};
  ferrule_state* state = NULL;
  OK(ferrule_state_create(tensors, 2, 40 + rank, &state));
  const ferrule_sync_report* report = NULL;
  OK(ferrule_sync(comm, state, NULL, &report));
  check_members(report->members);
  CHECK(weights[0] == 1 && report->revision == 41 && !report->lost_revision && report->hash != 0);
  if (rank == 0) {
    CHECK(report->diverged_count >= 1 && report->bytes_received >= sizeof weights);
    CHECK(!strcmp(report->diverged[report->diverged_count - 1], "weights"));
  } else {
    CHECK(report->diverged_count == 0 && report->bytes_sent >= sizeof weights);
  }
  CHECK((rank == 0 ? report->bytes_sent : report->bytes_received) == 0 && report->duration_ns > 0);
  ferrule_free(report);
  ferrule_state_destroy(state);
}

static void check_statistics(const ferrule_communicator* comm) {
  const ferrule_statistics* counts = NULL;
  OK(ferrule_get_statistics(comm, &counts));
  CHECK(counts->engine == FERRULE_ENGINE_EPOLL && counts->shared_memory_bytes == 0);
  CHECK(counts->registered_sends == 0 && counts->registered_receives == 0);
  CHECK(counts->zero_copy_sends == 0 && counts->zero_copy_dropped == 0);
  CHECK(counts->staging_bytes + counts->undo_bytes > 0 && counts->pinned_bytes == 0);
  CHECK(counts->failovers == 0 && counts->resent_frames == 0 && counts->corrupt_frames == 0);
  CHECK(counts->reactors == 2 && counts->bytes_sent[0] + counts->bytes_sent[1] >= bytes);
  ferrule_free(counts);
}

/* Says whether a sample has seen data go both ways. */
static bool check_flows(const ferrule_communicator* comm, int rank, uint64_t epoch) {
  const ferrule_flows* flows = NULL;
  OK(ferrule_get_flows(comm, &flows));
  bool has_traffic = false;
  for (size_t index = 0; index < flows->count; ++index) {
    const ferrule_flow* flow = flows->flows[index];
    check_peer(flow->peer, 1 - rank);
    CHECK(flow->epoch == epoch && flow->reactor < 2 && flow->stream == 0);
    CHECK(flow->path == FERRULE_PATH_PRIMARY && flow->sample_count > 0);
    const ferrule_flow_sample* last = flow->samples[flow->sample_count - 1];
    CHECK(last->time_us >= flow->samples[0]->time_us && flow->samples[0]->time_us > 0);
    CHECK(last->backlog_bytes <= 2 * bytes && last->retransmissions < 10000);
    CHECK(last->round_trip_us >= 0 && last->round_trip_us < 10000000);
    CHECK(last->state <= FERRULE_FLOW_LATE_PEER && *(const uint8_t*)&last->congested <= 1);
    has_traffic = has_traffic || (last->bytes_sent > 0 && last->bytes_received > 0);
  }
  ferrule_free(flows);
  return has_traffic;
}

static void check_group(ferrule_communicator* comm) {
  const ferrule_members* members = NULL;
  OK(ferrule_get_members(comm, &members));
  check_members(members);
  ferrule_free(members);
  const ferrule_census* census = NULL;
  OK(ferrule_get_census(comm, &census));
  CHECK(census->peers_in_run == 2 && census->peers_in_group == 2);
  CHECK(census->groups == 1 && census->largest_group == 2);
  ferrule_free(census);
  DONE(ferrule_barrier(comm, NULL));
  const ferrule_ring* ring = NULL;
  OK(ferrule_optimize_ring(comm, 0, &ring));
  CHECK(ring->count == 2 && ring->ranks[0] + ring->ranks[1] == 1 && ring->probes <= 2);
  ferrule_free(ring);
}

static void run_peer(const char* master, int rank) {
  ferrule_join_options options = pair_options(master, rank);
  options.name = names[rank];
  options.site = sites[rank];
  options.engine = FERRULE_ENGINE_EPOLL;
  options.transport = FERRULE_TRANSPORT_TCP;
  options.zero_copy = FERRULE_ZERO_COPY_NEVER;
  options.streams = 1;
  options.reactors = 2;
  ferrule_communicator* comm = NULL;
  OK(ferrule_join(&options, &comm));
  const uint64_t epoch = check_reports(comm, rank);
  check_sync_report(comm, rank);

  /* Flows are sampled while calls are in flight, so both go on until both have a sample. */
  const ferrule_buffer all = floats(values, count);
  int rounds = 0;
  do {
    CHECK(++rounds < 1000);
    values[0] = check_flows(comm, rank, epoch) ? 1 : 0;
    DONE(ferrule_all_reduce(comm, all, all, FERRULE_MIN, NULL));
  } while (values[0] == 0);
  check_statistics(comm);
  check_group(comm);
  ferrule_communicator_destroy(comm);
}

int main(void) {
  ferrule_master_options options;
  ferrule_master_options_init(&options, sizeof options);
  options.listen = "127.0.0.1:0";
  run_pair(&options, run_peer);
  return 0;
}
