// What an executor does after its epoch has ended. Only a copy to a device allocates here.
#include <algorithm>
#include <cstring>

#include "collectives/executor/executor.h"

namespace ferrule {

bool Executor::roll_back(std::uint64_t first_failed) noexcept {
  bool queued = true;
  for (auto entry = runs_.lower_bound(first_failed); entry != runs_.end(); ++entry) {
    Run& run = entry->second;
    run.restoring = true;
    if (run.job.borrower != nullptr) run.job.borrower->hold();
    try {
      for (const auto& [original, copy, on_device] : run.undo.pieces()) {
        if (!on_device) continue;
        port_.copy(run.job.store_lease.get(),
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
  for (auto& [key, run] : runs_) {
    if (!run.restoring) continue;
    Borrower* const borrower = run.job.borrower;
    // A packet that the kernel has yet to send must keep the bytes that it was given.
    const bool pinned =
        borrower != nullptr &&
        std::any_of(borrower->memory.begin(), borrower->memory.end(), std::cref(is_pinned));
    const auto pieces = run.undo.pieces();
    for (; !pinned && budget > 0 && run.restored_pieces < pieces.size(); ++run.restored_pieces) {
      const auto& [original, copy, on_device] = pieces[run.restored_pieces];
      if (on_device) continue;
      std::memcpy(original, copy.data(), copy.size());
      budget -= std::min(budget, copy.size());
    }
    run.restoring = pinned || run.restored_pieces < pieces.size();
    if (!run.restoring && borrower != nullptr) borrower->let_go();
    restored = restored && !run.restoring;
  }
  return restored;
}

}  // namespace ferrule
