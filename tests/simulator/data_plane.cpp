#include "tests/simulator/data_plane.h"

#include <algorithm>
#include <bit>

namespace ferrule::simulator {
namespace {

using Steps = std::vector<DataPlane::Step>;
using enum DataPlane::Step::Kind;

/// Beyond this a ring has so many steps that it only slows the simulation down.
constexpr int max_ring_peers = 8;

/// Pairs swap their sums. Ranks beyond a power of two give theirs first, and get the result last.
Steps doubling(int rank, int size) {
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  if (rank >= core) return {{send, rank - core}, {replace, rank - core}};
  Steps steps;
  if (rank + core < size) steps.push_back({combine, rank + core});
  for (int bit = 1; bit < core; bit *= 2) {
    steps.insert(steps.end(), {{send, rank ^ bit}, {combine, rank ^ bit}});
  }
  if (rank + core < size) steps.push_back({send, rank + core});
  return steps;
}

/// The sum goes round once to grow and once to spread, so no rank sends to the one it hears from.
Steps ring(int rank, int size) {
  const int before = (rank + size - 1) % size;
  const int after = (rank + 1) % size;
  Steps steps;
  if (rank > 0) steps.push_back({combine, before});
  if (size > 1) steps.push_back({send, after});
  if (rank < size - 1) steps.push_back({replace, before});
  if (rank < size - 2) steps.push_back({send, after});
  return steps;
}

/// Down or up a binary tree. Some ranks are done before they have heard from anyone.
Steps tree(int rank, int size, int root, bool down) {
  const int place = (rank + size - root) % size;
  Steps steps;
  if (place > 0) steps.push_back({down ? replace : send, ((place - 1) / 2 + root) % size});
  for (const int child : {2 * place + 1, 2 * place + 2}) {
    if (child < size) steps.push_back({down ? send : combine, (child + root) % size});
  }
  if (!down) std::reverse(steps.begin(), steps.end());
  return steps;
}

}  // namespace

void DataPlane::start(ModelCall& call, int rank, int size) {
  Execution& execution = executions_[call.number];
  execution.call = &call;
  execution.undo = call.buffer;
  if (call.has_root()) {
    execution.steps =
        tree(rank, size, call.root, call.arguments.collective == Collective::broadcast);
  } else {
    execution.steps = (call.arguments.ring && size <= max_ring_peers ? ring : doubling)(rank, size);
  }
  advance(execution);
}

void DataPlane::on_slice(int rank, const FrameHeader& header, std::uint64_t payload) {
  Execution& execution = executions_[header.call];
  execution.arrived.push_back({rank, header.digest, payload});
  if (execution.call != nullptr) advance(execution);
}

void DataPlane::advance(Execution& execution) {
  ModelCall& call = *execution.call;
  if (std::erase_if(execution.arrived,
                    [&](const Slice& slice) { return slice.digest != call.digest; })) {
    return callbacks_.on_mismatch(call.number);
  }
  for (; execution.next < execution.steps.size(); ++execution.next) {
    const Step& step = execution.steps[execution.next];
    if (step.kind == send) {
      FrameHeader header{.kind = FrameKind::slice, .call = call.number, .digest = call.digest};
      header.length = call.early() ? 0 : 1;  // Only a large call fills its packets.
      links_.send(step.rank, header, call.buffer);
      continue;
    }
    const auto slice = std::find_if(execution.arrived.begin(), execution.arrived.end(),
                                    [&](const Slice& other) { return other.rank == step.rank; });
    if (slice == execution.arrived.end()) return;
    call.buffer = step.kind == replace ? slice->payload : call.combine(call.buffer, slice->payload);
    execution.arrived.erase(slice);
  }
  callbacks_.on_done(call.number);
}

void DataPlane::roll_back(std::uint64_t first_failed) {
  for (auto entry = executions_.lower_bound(first_failed); entry != executions_.end(); ++entry) {
    const Execution& execution = entry->second;
    if (execution.call == nullptr || !execution.call->arguments.restore ||
        execution.call->buffer == execution.undo || world_.sabotage == Sabotage::skip_restore) {
      continue;
    }
    execution.call->buffer = execution.undo;
    world_.count(Counter::input_restored);
  }
  executions_.clear();
}

}  // namespace ferrule::simulator
