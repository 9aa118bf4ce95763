// What an executor does when its epoch ends. After `halt`, only a copy to a device allocates here.
#include <algorithm>

#include "collectives/executor/executor.h"

namespace ferrule {

void Executor::halt(std::uint64_t key, std::vector<Range>& finished) {
  const auto found = executions_.find(key);
  if (found == executions_.end()) return;
  Execution& execution = found->second;
  execution.halted = true;
  const Plan& plan = *execution.job.plan;
  for (std::uint32_t node = 0; node < plan.nodes.size(); ++node) {
    const Block& block = plan.nodes[node].step.target;
    if (block.area != Block::Area::output) continue;
    // All the waves that have begun have written their slice, except for some that are in flight.
    std::size_t from = execution.first_wave;
    const auto add_up_to = [&](std::size_t wave) {
      const std::size_t start = std::exchange(from, wave + 1) * plan.slice_count;
      const std::size_t end = std::min(block.count, wave * plan.slice_count);
      if (start < end) finished.push_back({block.offset + start, end - start});
    };
    for (const ActiveWave* active : execution.waves) {
      if (!active->wave.has_written(node)) add_up_to(active->wave.index());
    }
    add_up_to(execution.next_wave);
  }
}

bool Executor::roll_back(std::uint64_t first_failed) noexcept {
  bool queued = true;
  for (auto entry = executions_.lower_bound(first_failed); entry != executions_.end(); ++entry) {
    Execution& execution = entry->second;
    const Job& job = execution.job;
    execution.restoring = true;
    if (job.borrower != nullptr) job.borrower->hold();
    // The rounding errors of an element that is kept are in the result, so they stand.
    const auto is_kept = [&](const UndoLog::Piece& piece) {
      return job.resumption->keeps((piece.original - job.residual) / sizeof(float));
    };
    try {
      execution.for_each_log([&](UndoLog& log) {
        if (job.resumption != nullptr) log.forget_if(is_kept);
        for (const auto& [original, copy, on_device] : log.pieces()) {
          if (!on_device) continue;
          io_.copy(job.store_lease.get(),
                   {cuda::Direction::to_device, original, copy.data(), copy.size()}, std::nullopt);
        }
      });
    } catch (const std::bad_alloc&) {
      queued = false;
    }
  }
  return queued;
}

bool Executor::restore(std::size_t& budget, const PinTest& is_pinned) noexcept {
  bool restored = true;
  for (auto& [key, execution] : executions_) {
    if (!execution.restoring) continue;
    Borrower* const borrower = execution.job.borrower;
    // A packet that the kernel has yet to send must keep the bytes that it was given.
    const bool pinned =
        borrower != nullptr &&
        std::any_of(borrower->memory.begin(), borrower->memory.end(), std::cref(is_pinned));
    bool unfinished = pinned;
    execution.for_each_log([&](UndoLog& log) {
      if (!pinned) log.restore(budget);
      unfinished = unfinished || !log.pieces().empty();
    });
    execution.restoring = unfinished;
    if (!unfinished && borrower != nullptr) borrower->let_go();
    restored = restored && !unfinished;
  }
  return restored;
}

}  // namespace ferrule
