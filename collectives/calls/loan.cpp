#include "collectives/calls/loan.h"

#include <ferrule/device.h>
#include <pthread.h>

#include <array>
#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "collectives/calls/small_loans.h"
#include "cuda/runtime.h"
#include "engine/base/diagnostics.h"
#include "engine/base/memory.h"
#include "engine/base/shared_memory.h"

namespace ferrule {
namespace {

std::uintptr_t start_of(std::span<const std::byte> range) {
  return reinterpret_cast<std::uintptr_t>(range.data());
}

/// Ranges that may overlap one another. Each is kept as its first and its last 2^k bytes, for the
/// largest k that fits, which together cover it. Among pieces of one length, a single search then
/// finds whether any reaches into a given range.
class Ranges {
 public:
  [[nodiscard]] bool empty() const { return lengths_ == 0; }

  [[nodiscard]] bool overlaps(std::span<const std::byte> range) const {
    const std::uintptr_t start = start_of(range);
    for (std::size_t lengths = lengths_; lengths != 0; lengths &= lengths - 1) {
      const int order = std::countr_zero(lengths);
      const std::uintptr_t reach = (std::uintptr_t{1} << order) - 1;
      const auto piece = starts_[order].lower_bound(start - std::min(start, reach));
      if (piece != starts_[order].end() && *piece < start + range.size()) return true;
    }
    return false;
  }

  void add(std::span<const std::byte> range) {
    const std::size_t length = std::bit_floor(range.size());
    // If memory runs out, neither piece is added.
    Starts pieces{start_of(range), start_of(range.last(length))};
    starts_[std::countr_zero(length)].merge(pieces);
    lengths_ |= length;
  }

  void remove(std::span<const std::byte> range) {
    const std::size_t length = std::bit_floor(range.size());
    Starts& starts = starts_[std::countr_zero(length)];
    starts.erase(starts.find(start_of(range)));
    starts.erase(starts.find(start_of(range.last(length))));
    if (starts.empty()) lengths_ &= ~length;
  }

 private:
  using Starts = std::multiset<std::uintptr_t>;

  std::array<Starts, 64> starts_;  // By k.
  std::size_t lengths_ = 0;        // Has the bit 2^k if there are pieces of that length.
};

struct Free {
  void (*free)(void* data, std::size_t bytes);
  std::size_t bytes;

  void operator()(void* data) const { free(data, bytes); }
};

/// A buffer that was destroyed while on loan.
struct Orphan {
  std::span<const std::byte> bytes;
  std::unique_ptr<void, Free> owner;
};

/// By the address of their ends. They cannot overlap, since each still owns its memory.
using Orphans = std::map<std::uintptr_t, Orphan>;

struct Registry {
  /// Whoever may add or remove something holds this.
  class Lock {
   public:
    explicit Lock(Registry& all) : all_(all), lock_(all.mutex) { all.has_entries = true; }
    ~Lock() {
      all_.has_entries = !all_.read.empty() || !all_.written.empty() || !all_.kept.empty() ||
                         !all_.orphans.empty();
    }

   private:
    Registry& all_;
    std::lock_guard<std::mutex> lock_;
  };

  SmallLoans small;
  /// While this is false, a small loan has no business with what the mutex guards. It is set before
  /// anybody looks at the small loans, and a small loan changes its word before it looks here.
  std::atomic<bool> has_entries{false};
  std::mutex mutex;
  Ranges read;
  Ranges written;
  Ranges kept;
  Orphans orphans;

  Ranges& of(Loan::Access access) {
    return access == Loan::Access::read ? read : access == Loan::Access::write ? written : kept;
  }
  /// Leaves the small loans out.
  [[nodiscard]] bool conflicts(std::span<const std::byte> range, bool writes) const {
    return written.overlaps(range) || (writes && read.overlaps(range));
  }
  [[nodiscard]] bool on_loan(std::span<const std::byte> range) const {
    return conflicts(range, true) || kept.overlaps(range) || small.conflicts(range, true);
  }
};

/// Never destroyed, since a user's static Buffer may be destroyed later.
Registry& registry() {
  static auto* const instance = [] {
    auto* const made = new Registry();
    // A forked child drops the loans that it has inherited.
    const auto unlock = [] { registry().mutex.unlock(); };
    ::pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return made;
  }();
  return *instance;
}

/// If there is no memory to note a buffer that is on loan, it is never freed.
void free_after_loans(void* data, Free free) {
  const std::span bytes(static_cast<const std::byte*>(data), free.bytes);
  std::unique_ptr<void, Free> owner(data, free);
  Registry& all = registry();
  const Registry::Lock lock(all);
  if (!all.on_loan(bytes)) return;
  try {
    Orphan& orphan = all.orphans[start_of(bytes) + bytes.size()];
    orphan = {bytes, std::move(owner)};
  } catch (const std::bad_alloc&) {
    std::ignore = owner.release();
  }
}

Error overlap_error() {
  return invalid("its memory overlaps that of an operation that has not been waited for");
}

}  // namespace

Result<Loan> Loan::take(std::span<const std::byte> range, Access access) {
  Loan loan;
  if (range.empty()) return loan;
  const bool writes = access == Access::write;
  Registry& all = registry();
  loan.access_ = access;
  loan.place_ = all.small.add(range, writes);
  if (loan.place_) loan.range_ = range;
  if (!loan.place_ || all.has_entries) {
    const Registry::Lock lock(all);
    if (all.conflicts(range, writes)) return overlap_error();
    if (!loan.place_) all.of(access).add(range);
    loan.range_ = range;
  }
  if (all.small.conflicts(range, writes, loan.place_)) return overlap_error();
  return loan;
}

Result<Loan> Loan::keep_alive(std::span<const std::byte> range, Access access) {
  const bool writes = access == Access::write;
  Loan loan;
  Registry& all = registry();
  const Registry::Lock lock(all);
  if (all.conflicts(range, writes) || all.small.conflicts(range, writes)) return overlap_error();
  all.kept.add(range);
  loan.access_ = Access::none;
  loan.range_ = range;
  return loan;
}

bool Loan::covers(std::span<const std::byte> range) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  return !range.empty() && (all.conflicts(range, true) || all.small.conflicts(range, true));
}

void Loan::give_back() {
  Registry& all = registry();
  if (place_) all.small.remove(*place_);
  if (place_ && !all.has_entries) return;
  Orphans unused;  // Freed after the lock, since freeing device memory can block.
  const Registry::Lock lock(all);
  if (!place_) all.of(access_).remove(range_);
  const std::uintptr_t start = start_of(range_);
  for (auto next = all.orphans.upper_bound(start);
       next != all.orphans.end() && start_of(next->second.bytes) < start + range_.size();) {
    const auto orphan = next++;
    if (!all.on_loan(orphan->second.bytes)) unused.insert(all.orphans.extract(orphan));
  }
}

Result<void*> detail::allocate_buffer(std::size_t count, std::size_t element_bytes) try {
  if (count > PTRDIFF_MAX / element_bytes) return invalid("{} elements cannot be allocated", count);
  registry();  // So that freeing does not have to make it.
  auto memory = Memory::allocate(count * element_bytes);
  if (!memory) return memory.error();
  return std::move(*memory).release();
} catch (const std::bad_alloc&) {
  return out_of_memory(ErrorCode::system);
}

Result<void*> detail::allocate_shared_buffer(std::size_t count, std::size_t element_bytes) try {
  if (count == 0 || count > PTRDIFF_MAX / element_bytes)
    return allocate_buffer(count, element_bytes);
  registry();
  return allocate_shared(count * element_bytes);
} catch (const std::bad_alloc&) {
  return out_of_memory(ErrorCode::system);
}

void detail::free_buffer(void* data, std::size_t bytes) noexcept {
  const auto free = [](void* freed, std::size_t size) {
    if (!free_shared(freed)) std::ignore = Memory::adopt(freed, size);
  };
  if (data != nullptr) free_after_loans(data, {free, bytes});
}

Result<void*> detail::allocate_device_buffer(std::size_t count, std::size_t element_bytes,
                                             int device) try {
  if (count > PTRDIFF_MAX / element_bytes) return invalid("{} elements cannot be allocated", count);
  registry();
  return cuda::allocate(device, count * element_bytes);
} catch (const std::bad_alloc&) {
  return out_of_memory(ErrorCode::system);
}

void detail::free_device_buffer(void* data, std::size_t bytes) noexcept {
  const auto free = [](void* freed, std::size_t) { std::ignore = cuda::deallocate(freed); };
  if (data != nullptr) free_after_loans(data, {free, bytes});
}

}  // namespace ferrule
