#include "collectives/publishing/bytes.h"

#include <sys/mman.h>

#include <algorithm>

namespace ferrule::publishing {
namespace {

/// Large enough that no state runs into the kernel's limit on the number of mappings.
constexpr std::size_t slab_bytes = 32 * mib;

/// Huge pages, from which one thread cuts chunks. A heap would keep what other threads free, which
/// comes to twice the state.
struct Slab {
  Memory memory = allocate_or_throw(slab_bytes);
  std::size_t used = 0;
};

struct Cut {
  Cut(std::shared_ptr<Slab> from, std::size_t size)
      : slab(std::move(from)), part(Memory::adopt(slab->memory.data() + slab->used, size)) {
    slab->used += usual_chunk_bytes;
  }
  Cut(const Cut&) = delete;
  Cut& operator=(const Cut&) = delete;
  /// Chunks that never change would otherwise keep all their neighbours.
  ~Cut() { ::madvise(std::move(part).release(), usual_chunk_bytes, MADV_DONTNEED); }

  std::shared_ptr<Slab> slab;
  Memory part;
};

}  // namespace

Memory allocate_or_throw(std::size_t size) {
  auto memory = Memory::allocate(size);
  if (!memory) throw std::bad_alloc();
  return std::move(*memory);
}

Bytes allocate_bytes(std::size_t size) {
  if (size <= usual_chunk_bytes / 2 || size > usual_chunk_bytes) {
    return std::make_shared<const Memory>(allocate_or_throw(size));
  }
  thread_local std::weak_ptr<Slab> current;
  std::shared_ptr<Slab> slab = current.lock();
  if (!slab || slab->used == slab_bytes) current = slab = std::make_shared<Slab>();
  const auto cut = std::make_shared<const Cut>(std::move(slab), size);
  return {cut, &cut->part};
}

Bytes copy_of(std::span<const std::byte> bytes) {
  Bytes copy = allocate_bytes(bytes.size());
  std::ranges::copy(bytes, copy->data());
  return copy;
}

}  // namespace ferrule::publishing
