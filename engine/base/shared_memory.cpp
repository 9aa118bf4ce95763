#include "engine/base/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>

#include "engine/base/diagnostics.h"
#include "engine/base/fork.h"
#include "engine/base/memory.h"

namespace ferrule {
namespace {

constexpr int collapse_advice = 25;  // MADV_COLLAPSE, from Linux 6.1.

struct SharedBuffer {
  Descriptor file;
  SharedMapping mapping;
  Birthplace birthplace{};
};

struct SharedBuffers {
  std::mutex mutex;
  std::map<const std::byte*, SharedBuffer, std::greater<>> by_start;
};

/// Null until there is a buffer. Never destroyed, since a user's static one may be freed later.
std::atomic<SharedBuffers*> all_buffers{nullptr};

SharedBuffers& make_buffers() {
  [[maybe_unused]] static const bool made = [] {
    all_buffers = new SharedBuffers();
    const auto unlock = [] { all_buffers.load()->mutex.unlock(); };
    return ::pthread_atfork([] { all_buffers.load()->mutex.lock(); }, unlock, unlock) == 0;
  }();
  return *all_buffers;
}

/// Most systems give a memfd no huge pages by themselves, but will merge pages on request. That
/// needs one page of each to exist.
void prefer_huge_pages(std::span<std::byte> bytes) {
  const std::size_t whole = bytes.size() / huge_page_bytes * huge_page_bytes;
  for (std::size_t offset = 0; offset < whole; offset += huge_page_bytes) bytes[offset] = {};
  ::madvise(bytes.data(), whole, collapse_advice);
}

}  // namespace

Result<Descriptor> SharedMapping::make_file(std::size_t bytes) {
  Descriptor file(::memfd_create("ferrule", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return system_error("cannot share memory", errno);
  }
  return file;
}

Result<SharedMapping> SharedMapping::map(const Descriptor& file, int protection) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0) {
    return Error{ErrorCode::protocol, "the shared memory is not sealed"};
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  std::byte* const data = map_aligned(size, protection, file.get());
  if (data == nullptr) return system_error("cannot map shared memory", errno);
  SharedMapping mapping;
  mapping.bytes_ = {data, size};
  mapping.file_id_ = status.st_ino;
  return mapping;
}

SharedMapping::~SharedMapping() {
  if (bytes_.data() != nullptr) unmap_aligned(bytes_);
}

Result<void*> allocate_shared(std::size_t bytes) {
  SharedBuffers& all = make_buffers();
  // A memfd takes any size, and fails only when its pages are touched. This asks the kernel first.
  if (const auto trial = Memory::allocate(bytes); !trial) return trial.error();
  auto file = SharedMapping::make_file(bytes);
  if (!file) return file.error();
  auto mapping = SharedMapping::map(*file, PROT_READ | PROT_WRITE);
  if (!mapping) return mapping.error();
  prefer_huge_pages(mapping->bytes());
  std::byte* const data = mapping->bytes().data();
  SharedBuffer buffer{std::move(*file), std::move(*mapping)};
  const std::lock_guard lock(all.mutex);
  all.by_start.emplace(data, std::move(buffer));
  return data;
}

bool free_shared(void* data) noexcept {
  SharedBuffers* const all = all_buffers;
  if (all == nullptr) return false;
  std::unique_lock lock(all->mutex);
  const auto entry = all->by_start.extract(static_cast<const std::byte*>(data));
  lock.unlock();
  // Peers keep their mappings for a while, and those must not keep the pages.
  if (entry && !entry.mapped().birthplace.is_in_forked_child()) {
    ::fallocate(entry.mapped().file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                INT64_MAX);
  }
  return !entry.empty();
}

std::optional<SharedPlace> find_shared(std::span<const std::byte> bytes) {
  SharedBuffers* const all = all_buffers;
  if (all == nullptr) return std::nullopt;
  const std::lock_guard lock(all->mutex);
  const auto found = all->by_start.lower_bound(bytes.data());
  if (found == all->by_start.end()) return std::nullopt;
  const auto& [file, mapping, birthplace] = found->second;
  const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(bytes.data()) -
                               reinterpret_cast<std::uintptr_t>(found->first);
  if (offset + bytes.size() > mapping.bytes().size()) return std::nullopt;
  return SharedPlace{file.get(), mapping.file_id(), offset};
}

}  // namespace ferrule
