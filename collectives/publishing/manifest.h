// Which tensors a snapshot has, and the hash of each of their chunks.
#pragma once

#include <ferrule/result.h>
#include <ferrule/types.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "collectives/publishing/bytes.h"
#include "master/control/follower_messages.h"
#include "simd/hash.h"

namespace ferrule::publishing {

using simd::Hash;

/// With chunks of the usual size, a shard has up to 512 GiB.
inline constexpr std::size_t max_chunks = std::size_t{1} << 21;
/// Of a manifest, and of any other frame between followers.
inline constexpr std::size_t max_payload_bytes = 64 * mib;

struct Field {
  std::string name;
  std::uint64_t count = 0;
  DataType type = DataType::uint8;

  [[nodiscard]] std::size_t bytes() const { return count * size_of(type); }
  bool operator==(const Field&) const = default;
};

struct Layout {
  struct Chunk {
    std::size_t field;
    std::size_t offset;
    std::size_t size;
  };

  /// Fails past `max_chunks`.
  static Result<std::shared_ptr<const Layout>> create(std::vector<Field> fields,
                                                      std::size_t chunk_bytes = usual_chunk_bytes);

  [[nodiscard]] std::size_t width_of(std::size_t chunk) const {
    return size_of(fields[chunks[chunk].field].type);
  }
  bool operator==(const Layout& other) const {
    return chunk_bytes == other.chunk_bytes && fields == other.fields;
  }

  std::vector<Field> fields;
  std::size_t chunk_bytes = 0;
  std::vector<Chunk> chunks{};  ///< In the order of the fields.
};

using LayoutPtr = std::shared_ptr<const Layout>;

struct Manifest {
  static Manifest create(LayoutPtr layout, std::vector<Hash> hashes);
  /// Fails unless the bytes are those that `root` names, and are well formed.
  static Result<Manifest> decode(Bytes encoded, Root root);

  LayoutPtr layout;
  std::vector<Hash> hashes;
  Bytes encoded;
  Root root = 0;
};

Root root_of(std::span<const std::byte> encoded_manifest);

/// Fails with `mismatch`, naming the first tensor that differs, unless the shards' parts laid end
/// to end are the subscriber's tensors.
Result<void> check_fit(std::span<const LayoutPtr> shards, const Layout& own);

}  // namespace ferrule::publishing
