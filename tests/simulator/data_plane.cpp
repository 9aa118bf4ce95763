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

/// A word that is kept comes down from its holder. Any other goes up to a root of its own first.
Steps resume(const ModelCall& call, const Epoch& epoch, int rank, std::size_t word) {
  const auto size = static_cast<int>(epoch.members.size());
  int root = static_cast<int>(word) % size;
  Steps steps = tree(rank, size, root, false);
  for (const KeptRange& kept : call.resumption->kept()) {
    if (word < kept.offset || word >= kept.end()) continue;
    if (kept.holder == 0) return {};
    root = epoch.rank_of(kept.holder);
    steps.clear();
  }
  Steps down = tree(rank, size, root, true);
  down.insert(down.begin() + (rank == root ? 0 : 1), {settle});
  steps.insert(steps.end(), down.begin(), down.end());
  return steps;
}

}  // namespace

void DataPlane::start(ModelCall& call, const Epoch& epoch, int rank) {
  const auto size = static_cast<int>(epoch.members.size());
  Execution& execution = executions_[call.number];
  execution.call = &call;
  execution.undo = call.buffer;
  if (call.arguments.small_broadcast && rank != call.root) call.buffer = 0;
  if (call.resumption) {
    for (std::size_t word = 0; word < call.words.size(); ++word) {
      execution.strands.push_back({resume(call, epoch, rank, word), 0, call.words[word]});
    }
  } else if (call.has_root() && !call.arguments.small_broadcast) {
    execution.strands = {
        {tree(rank, size, call.root, call.arguments.collective == Collective::broadcast)}};
  } else {
    execution.strands = {
        {(call.arguments.ring && size <= max_ring_peers ? ring : doubling)(rank, size)}};
  }
  advance(execution);
}

std::vector<Range> DataPlane::halt(std::uint64_t call) {
  Execution& execution = executions_[call];
  execution.halted = world_.sabotage != Sabotage::skip_halt;
  return execution.finished;
}

void DataPlane::on_slice(int rank, const FrameHeader& header, std::uint64_t payload) {
  Execution& execution = executions_[header.call];
  execution.arrived.push_back({rank, header.digest, payload, header.wave});
  if (execution.call != nullptr && !execution.halted) advance(execution);
}

void DataPlane::advance(Execution& execution) {
  const ModelCall& call = *execution.call;
  if (std::erase_if(execution.arrived,
                    [&](const Slice& slice) { return slice.digest != call.digest; })) {
    return callbacks_.on_mismatch(call.number);
  }
  bool done = true;
  for (std::uint32_t word = 0; word < execution.strands.size(); ++word) {
    done = advance(execution, word) && done;
  }
  if (done) callbacks_.on_done(call.number);
}

bool DataPlane::advance(Execution& execution, std::uint32_t word) {
  ModelCall& call = *execution.call;
  Strand& strand = execution.strands[word];
  std::uint64_t& value = call.resumption ? strand.scratch : call.buffer;
  for (; strand.next < strand.steps.size(); ++strand.next) {
    const Step& step = strand.steps[strand.next];
    if (step.kind == settle) {
      call.words[word] = value;
      execution.finished.push_back({word, 1});
      continue;
    }
    if (step.kind == send) {
      FrameHeader header{
          .kind = FrameKind::slice, .call = call.number, .digest = call.digest, .wave = word};
      header.length = call.early() ? 0 : 1;  // Only a large call fills its packets.
      links_.send(step.rank, header, value);
      continue;
    }
    const auto slice = std::find_if(
        execution.arrived.begin(), execution.arrived.end(),
        [&](const Slice& other) { return other.rank == step.rank && other.word == word; });
    if (slice == execution.arrived.end()) return false;
    value = step.kind == replace ? slice->payload : call.combine(value, slice->payload);
    execution.arrived.erase(slice);
  }
  return true;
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
