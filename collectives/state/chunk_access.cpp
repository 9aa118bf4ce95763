#include "collectives/state/chunk_access.h"

#include <cstring>

#include "cuda/copier.h"

namespace ferrule {

static_assert(max_chunk_bytes <= huge_page_bytes, "a chunk must fit in the copier's window");

void ChunkAccess::append_hashes(std::span<const Chunk> chunks, std::vector<Hash>& hashes) const {
  while (!chunks.empty()) {
    // As many chunks as the window takes share one wait.
    std::vector<std::span<const std::byte>> batch;
    auto room = lease_ != nullptr ? lease_->copier().window() : std::span<std::byte>();
    for (const Chunk& chunk : chunks) {
      const std::size_t size = chunk.bytes.size();
      if (!chunk.on_device) {
        batch.emplace_back(chunk.bytes);
        continue;
      }
      if (size > room.size()) break;
      lease_->copy({cuda::Direction::to_host, room.data(), chunk.bytes.data(), size});
      batch.emplace_back(room.first(size));
      room = room.subspan(size);
    }
    std::ignore = finish();
    for (const auto bytes : batch) hashes.push_back(simd::hash_of(bytes));
    chunks = chunks.subspan(batch.size());
  }
}

void ChunkAccess::read(const Chunk& chunk, std::byte* target) const {
  const auto [source, size] = std::pair(chunk.bytes.data(), chunk.bytes.size());
  if (chunk.on_device) return lease_->copy({cuda::Direction::to_host, target, source, size});
  std::memcpy(target, source, size);
}

void ChunkAccess::write(const Chunk& chunk, const std::byte* source) const {
  const auto [target, size] = std::pair(chunk.bytes.data(), chunk.bytes.size());
  if (chunk.on_device) return lease_->copy({cuda::Direction::to_device, target, source, size});
  std::memcpy(target, source, size);
}

Result<void> ChunkAccess::finish() const {
  return lease_ != nullptr ? lease_->finish() : Result<void>();
}

}  // namespace ferrule
