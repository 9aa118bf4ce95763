// What an executor does after its epoch has ended. Only a copy to a device allocates here.
#include <algorithm>
#include <cstring>

#include "collectives/executor/executor.h"

namespace ferrule {

bool Executor::roll_back(std::uint64_t first_failed) noexcept {
  bool queued = true;
  for (auto entry = executions_.lower_bound(first_failed); entry != executions_.end(); ++entry) {
    Execution& execution = entry->second;
    execution.restoring = true;
    if (execution.job.borrower != nullptr) execution.job.borrower->hold();
    try {
      for (const auto& [original, copy, on_device] : execution.undo.pieces()) {
        if (!on_device) continue;
        io_.copy(execution.job.store_lease.get(),
                 {cuda::Direction::to_device, original, copy.data(), copy.size()}, std::nullopt);
      }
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
    const auto pieces = execution.undo.pieces();
    for (; !pinned && budget > 0 && execution.restored_pieces < pieces.size();
         ++execution.restored_pieces) {
      const auto& [original, copy, on_device] = pieces[execution.restored_pieces];
      if (on_device) continue;
      std::memcpy(original, copy.data(), copy.size());
      budget -= std::min(budget, copy.size());
    }
    execution.restoring = pinned || execution.restored_pieces < pieces.size();
    if (!execution.restoring && borrower != nullptr) borrower->let_go();
    restored = restored && !execution.restoring;
  }
  return restored;
}

}  // namespace ferrule
