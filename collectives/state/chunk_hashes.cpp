#include "collectives/state/chunk_hashes.h"

#include <algorithm>

namespace ferrule {
namespace {

constexpr std::size_t chunks_per_sample = 3;
constexpr std::size_t chunk_probe_bytes = 256;

}  // namespace

ChunkHashes::ChunkHashes(const Tensors& tensors, ChunkAccess access)
    : tensors_(tensors),
      access_(access),
      hashes_(tensors.chunks.size()),
      known_(tensors.chunks.size()) {
  const auto shared = std::span(tensors.chunks).first(tensors.shared_chunks);
  for (const Chunk& chunk : shared) state_bytes_ += chunk.bytes.size();
  // The sample is spread evenly over the bytes, so that many small tensors do not crowd out the
  // large ones.
  const std::uint64_t stride = state_bytes_ / chunks_per_sample + 1;
  std::uint64_t next = stride / 2;
  std::uint64_t end = 0;
  for (std::size_t chunk = 0; chunk < shared.size(); ++chunk) {
    end += shared[chunk].bytes.size();
    if (next >= end) continue;
    sampled_.push_back(chunk);
    while (next < end) next += stride;
  }
  compute(sampled_);
}

void ChunkHashes::compute(std::span<const std::size_t> chunks) {
  std::vector<Chunk> batch;
  batch.reserve(chunks.size());
  for (const std::size_t chunk : chunks) batch.push_back(tensors_.chunks[chunk]);
  std::vector<Hash> hashes;
  access_.append_hashes(batch, hashes);
  for (std::size_t index = 0; index < chunks.size(); ++index) set(chunks[index], hashes[index]);
}

std::span<const Hash> ChunkHashes::first(std::size_t count) {
  std::vector<std::size_t> missing;
  for (std::size_t chunk = 0; chunk < count; ++chunk) {
    if (!known_[chunk]) missing.push_back(chunk);
  }
  compute(missing);
  return std::span(hashes_).first(count);
}

Hash ChunkHashes::of(std::size_t chunk) {
  if (!known_[chunk]) compute({&chunk, 1});
  return hashes_[chunk];
}

bool ChunkHashes::set(std::size_t chunk, Hash hash) {
  const bool is_new = !known_[chunk] || hashes_[chunk] != hash;
  hashes_[chunk] = hash;
  known_[chunk] = true;
  return is_new;
}

Hash ChunkHashes::of_state(std::span<const Hash> shared_chunks) {
  return simd::hash_of(std::as_bytes(shared_chunks));
}

bool ChunkHashes::knows_state() const {
  const auto end = known_.begin() + static_cast<std::ptrdiff_t>(tensors_.shared_chunks);
  return std::find(known_.begin(), end, false) == end;
}

std::uint64_t ChunkHashes::sample() const {
  std::vector<Hash> hashes;
  hashes.reserve(sampled_.size());
  for (const std::size_t chunk : sampled_) hashes.push_back(hashes_[chunk]);
  return of_state(hashes).low;
}

void ChunkHashes::check_sample() {
  const std::uint64_t before = sample();
  compute(sampled_);
  if (sample() == before) return;
  known_.assign(known_.size(), false);
  for (const std::size_t chunk : sampled_) known_[chunk] = true;
}

std::vector<std::uint64_t> ChunkHashes::probes(std::size_t count) const {
  const auto whole = std::span(tensors_.chunks).first(count);
  std::vector<Chunk> fronts(whole.begin(), whole.end());
  for (Chunk& front : fronts) {
    front.bytes = front.bytes.first(std::min(front.bytes.size(), chunk_probe_bytes));
  }
  std::vector<Hash> hashes;
  access_.append_hashes(fronts, hashes);
  std::vector<std::uint64_t> probes;
  probes.reserve(count);
  for (const Hash& hash : hashes) probes.push_back(hash.low);
  return probes;
}

}  // namespace ferrule
