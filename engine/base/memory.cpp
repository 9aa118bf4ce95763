#include "engine/base/memory.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

constexpr std::size_t alignment = 64;
constexpr std::size_t page_bytes = 64 * kib;  // The largest base page of any supported CPU.

struct Heap {
  void* (*allocate)(std::size_t alignment, std::size_t bytes);
  void (*free)(void* data);
};

Result<Heap> load_heap() {
#ifdef FERRULE_SANITIZED
  // The sanitizers cannot see into mimalloc.
  return Heap{&std::aligned_alloc, &std::free};
#else
  // Distributions build mimalloc with its own malloc and operator new, which would replace the
  // host's if we linked it. Loaded locally, it serves Ferrule alone.
  void* library = ::dlopen(FERRULE_MIMALLOC_SONAME, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return make_error(ErrorCode::system, "{}", ::dlerror());
  return Heap{reinterpret_cast<decltype(Heap::allocate)>(::dlsym(library, "mi_aligned_alloc")),
              reinterpret_cast<decltype(Heap::free)>(::dlsym(library, "mi_free"))};
#endif
}

const Result<Heap>& heap() {
  static const auto* const loaded = new Result<Heap>(load_heap());
  return *loaded;
}

}  // namespace

/// It reserves more than it needs, and trims both ends.
std::byte* map_aligned(std::size_t bytes, int protection, int file) {
  const std::size_t kept = round_up(bytes, page_bytes);
  void* reserved = ::mmap(nullptr, kept + huge_page_bytes, file < 0 ? protection : PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(reserved);
  const std::size_t lead = round_up(address, huge_page_bytes) - address;
  std::byte* data = static_cast<std::byte*>(reserved) + lead;
  if (lead > 0) ::munmap(reserved, lead);
  ::munmap(data + kept, huge_page_bytes - lead);
  if (file >= 0 && ::mmap(data, bytes, protection, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
    const int cause = errno;
    ::munmap(data, kept);
    errno = cause;
    return nullptr;
  }
  ::madvise(data, kept, MADV_HUGEPAGE);
  return data;
}

void unmap_aligned(std::span<std::byte> bytes) {
  ::munmap(bytes.data(), round_up(bytes.size(), page_bytes));
}

Result<Memory> Memory::allocate(std::size_t bytes) {
  if (bytes == 0) return Memory();
  void* data = nullptr;
  if (bytes < huge_page_bytes) {
    if (!heap()) return heap().error();
    data = heap()->allocate(alignment, round_up(bytes, alignment));
  } else if (bytes <= PTRDIFF_MAX) {
    data = map_aligned(bytes, PROT_READ | PROT_WRITE);
  }
  if (data == nullptr) return system_error(fmt::format("cannot allocate {} bytes", bytes), ENOMEM);
  return adopt(data, bytes);
}

Memory::~Memory() {
  if (data_ == nullptr) return;
  if (size_ < huge_page_bytes) {
    heap()->free(data_);
  } else {
    unmap_aligned(bytes());
  }
}

}  // namespace ferrule
