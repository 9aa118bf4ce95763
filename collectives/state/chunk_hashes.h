// The hashes of a state's chunks during one sync. Each is computed once, when it is first needed.
#pragma once

#include <vector>

#include "collectives/state/chunk_access.h"
#include "collectives/state/tensors.h"

namespace ferrule {

class ChunkHashes {
 public:
  /// Hashes the sample.
  ChunkHashes(const Tensors& tensors, ChunkAccess access);

  /// Those of the first `count` chunks.
  std::span<const Hash> first(std::size_t count);
  Hash of(std::size_t chunk);
  [[nodiscard]] bool knows(std::size_t chunk) const { return known_[chunk]; }
  /// Returns false if the chunk is known to have had that hash already.
  bool set(std::size_t chunk, Hash hash);

  /// The hash of the tensors that may not differ.
  Hash of_state() { return of_state(first(tensors_.shared_chunks)); }
  static Hash of_state(std::span<const Hash> shared_chunks);
  /// Whether `of_state` has no chunk left to hash.
  [[nodiscard]] bool knows_state() const;
  /// See `Claim::sample`.
  [[nodiscard]] std::uint64_t sample() const;
  /// Hashes the sample again, and forgets all other hashes if it has changed.
  void check_sample();

  /// For each of the first `count` chunks, a short hash of its first bytes. Chunks whose probes
  /// differ are not the same, and finding that out reads next to nothing of them.
  [[nodiscard]] std::vector<std::uint64_t> probes(std::size_t count) const;

  /// Of the tensors that may not differ.
  [[nodiscard]] std::uint64_t state_bytes() const { return state_bytes_; }

 private:
  void compute(std::span<const std::size_t> chunks);

  const Tensors& tensors_;
  ChunkAccess access_;
  std::vector<Hash> hashes_;
  std::vector<bool> known_;
  std::vector<std::size_t> sampled_;
  std::uint64_t state_bytes_ = 0;
};

}  // namespace ferrule
