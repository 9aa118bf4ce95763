// The master, and joining, leaving and looking at a group.
#include "c/boundary.h"

using namespace ferrule;
using namespace ferrule::c;

struct ferrule_master {
  Master master;
  std::string address = master.address();
};

ferrule_status ferrule_master_start(const ferrule_master_options* options, ferrule_master** out) {
  return guarded([&] {
    auto*& handle = required(out, "out");
    handle = new ferrule_master{Master::start(convert(options)).value()};
  });
}

const char* ferrule_master_address(const ferrule_master* master) { return master->address.c_str(); }
size_t ferrule_master_peers(const ferrule_master* master) { return master->master.peers(); }
void ferrule_master_destroy(ferrule_master* master) { delete master; }

ferrule_status ferrule_join(const ferrule_join_options* options, ferrule_communicator** out) {
  return guarded([&] {
    auto*& handle = required(out, "out");
    handle = new ferrule_communicator{Communicator::join(convert(options)).value()};
  });
}

ferrule_status ferrule_split(ferrule_communicator* comm, int color, int key,
                             ferrule_communicator** out) {
  return guarded([&] {
    Communicator part = required(comm, "comm").split(color, key).value();
    auto*& handle = required(out, "out");
    handle = new ferrule_communicator{std::move(part)};
  });
}

ferrule_status ferrule_admit_peers(ferrule_communicator* comm, size_t* admitted) {
  return guarded([&] {
    const std::size_t count = required(comm, "comm").admit_peers().value();
    if (admitted != nullptr) *admitted = count;
  });
}

ferrule_status ferrule_optimize_ring(ferrule_communicator* comm, int64_t max_age_seconds,
                                     const ferrule_ring** out) {
  return guarded([&] {
    const RingReport report =
        required(comm, "comm").optimize_ring(std::chrono::seconds(max_age_seconds)).value();
    give_record(out, [&](Arena& arena) {
      return ferrule_ring{report.ring.size(), arena.array(report.ring), report.probes};
    });
  });
}

int ferrule_rank(const ferrule_communicator* comm) { return comm->rank(); }
int ferrule_size(const ferrule_communicator* comm) { return comm->size(); }

ferrule_status ferrule_get_members(const ferrule_communicator* comm, const ferrule_members** out) {
  return guarded([&] {
    give_record(out, [&](Arena& arena) { return arena.members(required(comm, "comm").members()); });
  });
}

ferrule_status ferrule_get_ring(const ferrule_communicator* comm, const ferrule_ring** out) {
  return guarded([&] {
    const std::vector<int> ring = required(comm, "comm").ring();
    give_record(out, [&](Arena& arena) { return ferrule_ring{ring.size(), arena.array(ring), 0}; });
  });
}

ferrule_status ferrule_get_topology(const ferrule_communicator* comm,
                                    const ferrule_topology** out) {
  return guarded([&] {
    const Topology topology = required(comm, "comm").topology();
    give_record(out, [&](Arena& arena) {
      const auto keep = [&](const TopologyLevel& level) {
        return arena.keep(ferrule_topology_level{level.round_trip.count(), level.bytes_per_second});
      };
      return ferrule_topology{topology.site_of.size(),       arena.array(topology.site_of),
                              arena.array(topology.host_of), keep(topology.within_sites),
                              keep(topology.between_sites),  topology.fixed};
    });
  });
}

ferrule_status ferrule_get_census(const ferrule_communicator* comm, const ferrule_census** out) {
  return guarded([&] {
    const Census census = required(comm, "comm").census();
    give_record(out, [&](Arena&) {
      return ferrule_census{census.peers_in_run, census.peers_in_group, census.groups,
                            census.largest_group};
    });
  });
}

void ferrule_close(ferrule_communicator* comm) {
  if (comm != nullptr) comm->close();
}

void ferrule_abort(ferrule_communicator* comm) {
  if (comm != nullptr) comm->abort();
}

void ferrule_communicator_destroy(ferrule_communicator* comm) { delete comm; }
