#include "collectives/loan.h"

#include <ferrule/device.h>
#include <pthread.h>

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "cuda/runtime.h"
#include "engine/diagnostics.h"
#include "engine/memory.h"

namespace ferrule {
namespace {

class Ranges {
 public:
  [[nodiscard]] bool overlaps(std::span<const std::byte> range) const {
    const auto start = reinterpret_cast<std::uintptr_t>(range.data());
    for (auto other = sizes_.lower_bound(start - std::min(start, longest_));
         other != sizes_.end() && other->first < start + range.size(); ++other) {
      if (other->first + other->second > start) return true;
    }
    return false;
  }

  void add(std::span<const std::byte> range) {
    sizes_.emplace(reinterpret_cast<std::uintptr_t>(range.data()), range.size());
    longest_ = std::max<std::uintptr_t>(longest_, range.size());
  }

  void remove(std::span<const std::byte> range) {
    auto entry = sizes_.lower_bound(reinterpret_cast<std::uintptr_t>(range.data()));
    while (entry->second != range.size()) ++entry;
    sizes_.erase(entry);
    if (sizes_.empty()) longest_ = 0;
  }

 private:
  std::multimap<std::uintptr_t, std::size_t> sizes_;
  std::uintptr_t longest_ = 0;  // How far before a range another can start and still reach it.
};

/// A buffer that was destroyed while on loan.
struct Orphan {
  std::span<const std::byte> bytes;
  std::shared_ptr<void> owner;
};

struct Registry {
  std::mutex mutex;
  Ranges read;
  Ranges written;
  std::list<Orphan> orphans;

  Ranges& of(Loan::Access access) { return access == Loan::Access::read ? read : written; }
  [[nodiscard]] bool on_loan(std::span<const std::byte> range) const {
    return read.overlaps(range) || written.overlaps(range);
  }
};

/// Never destroyed, since a user's static Buffer may be destroyed later.
Registry& registry() {
  static auto* const instance = [] {
    // A forked child drops the loans that it has inherited.
    const auto unlock = [] { registry().mutex.unlock(); };
    ::pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry();
  }();
  return *instance;
}

template <class Free>
void free_after_loans(void* data, std::size_t bytes, Free free) {
  Orphan orphan{{static_cast<const std::byte*>(data), bytes}, {data, free}};
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  if (all.on_loan(orphan.bytes)) all.orphans.push_back(std::move(orphan));
}

}  // namespace

Result<Loan> Loan::take(std::span<const std::byte> range, Access access) {
  Loan loan;
  if (range.empty()) return loan;
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  if (access == Access::read ? all.written.overlaps(range) : all.on_loan(range)) {
    return invalid("its memory overlaps that of an operation that has not been waited for");
  }
  all.of(access).add(range);
  loan.range_ = range;
  loan.access_ = access;
  return loan;
}

bool Loan::covers(std::span<const std::byte> range) {
  const std::lock_guard lock(registry().mutex);
  return !range.empty() && registry().on_loan(range);
}

Loan::~Loan() {
  if (range_.empty()) return;
  Registry& all = registry();
  std::list<Orphan> unused;  // Freed after the lock, since freeing device memory can block.
  const std::lock_guard lock(all.mutex);
  all.of(access_).remove(range_);
  for (auto next = all.orphans.begin(); next != all.orphans.end();) {
    const auto orphan = next++;
    if (!all.on_loan(orphan->bytes)) unused.splice(unused.end(), all.orphans, orphan);
  }
}

Result<void*> detail::allocate_buffer(std::size_t count, std::size_t element_bytes) {
  if (count > PTRDIFF_MAX / element_bytes) return invalid("{} elements cannot be allocated", count);
  auto memory = Memory::allocate(count * element_bytes);
  if (!memory) return memory.error();
  return std::move(*memory).release();
}

void detail::free_buffer(void* data, std::size_t bytes) noexcept {
  if (data == nullptr) return;
  free_after_loans(data, bytes,
                   [bytes](void* freed) { std::ignore = Memory::adopt(freed, bytes); });
}

Result<void*> detail::allocate_device_buffer(std::size_t count, std::size_t element_bytes,
                                             int device) {
  if (count > PTRDIFF_MAX / element_bytes) return invalid("{} elements cannot be allocated", count);
  return cuda::allocate(device, count * element_bytes);
}

void detail::free_device_buffer(void* data, std::size_t bytes) noexcept {
  if (data != nullptr) free_after_loans(data, bytes, &cuda::deallocate);
}

}  // namespace ferrule
