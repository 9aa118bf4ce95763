// Shared state.
#include "c/boundary.h"

using namespace ferrule;
using namespace ferrule::c;

ferrule_status ferrule_state_create(const ferrule_tensor* tensors, size_t count, uint64_t revision,
                                    ferrule_state** out) {
  return guarded([&] {
    auto*& handle = required(out, "out");
    if (count > 0) required(tensors, "tensors");
    std::vector<Tensor> list;
    for (const ferrule_tensor& tensor : std::span(tensors, count)) {
      list.push_back({&required(tensor.name, "name"), as_output(tensor.data), tensor.may_differ});
    }
    handle = new ferrule_state{SharedState::create(std::move(list), revision).value()};
  });
}

uint64_t ferrule_state_revision(const ferrule_state* state) { return state->revision(); }

void ferrule_state_set_revision(ferrule_state* state, uint64_t revision) {
  state->set_revision(revision);
}

bool ferrule_state_valid(const ferrule_state* state) { return state->valid(); }
void ferrule_state_destroy(ferrule_state* state) { delete state; }

ferrule_status ferrule_sync(ferrule_communicator* comm, ferrule_state* state,
                            const ferrule_sync_options* options, const ferrule_sync_report** out) {
  SyncOptions converted;
  const ferrule_status usable = guarded([&] {
    required(state, "state");
    converted = convert(options);
  });
  if (usable != FERRULE_OK)
    return ferrule_wait(ferrule_refuse(comm, ferrule_last_error()), nullptr);
  return guarded([&] {
    const SyncReport report = required(comm, "comm").sync(*state, converted).value();
    give_record(out, [&](Arena& arena) {
      return ferrule_sync_report{
          arena.keep(arena.members(report.members)),
          report.revision,
          report.lost_revision ? arena.keep(*report.lost_revision) : nullptr,
          report.hash,
          report.diverged.size(),
          arena.array(report.diverged, [&](const std::string& name) { return arena.text(name); }),
          report.bytes_sent,
          report.bytes_received,
          report.duration.count()};
    });
  });
}
