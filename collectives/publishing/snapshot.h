// One shard's tensors at one revision, as blocks that never change. Snapshots share the blocks
// that they have in common, and each block carries the patches that led to it.
#pragma once

#include <optional>

#include "collectives/publishing/manifest.h"

namespace ferrule::publishing {

/// A block keeps so many patches, and only as long as they are smaller than it all together.
inline constexpr std::size_t max_history = 16;

struct Block;
using BlockPtr = std::shared_ptr<const Block>;

/// The bytes of one chunk.
struct Block {
  /// Hashes the bytes.
  static BlockPtr of(Bytes bytes);
  /// The block for a chunk that was `previous`, which may be null. It is that one if nothing has
  /// changed.
  static BlockPtr after(const BlockPtr& previous, std::span<const std::byte> bytes,
                        std::size_t width);
  /// Applies what `patches_from` gave. Null if that is malformed, or is for another base.
  static BlockPtr patched(const Block& base, std::span<const std::byte> patches);

  /// The patches that turn the block with that hash into this one. Null if they are gone.
  [[nodiscard]] Bytes patches_from(Hash base) const;

  Hash hash;
  Bytes bytes;
  std::vector<Bytes> history{};  ///< The oldest is first. Each begins with the hash of its base.
};

struct Snapshot {
  /// With all its blocks.
  static std::shared_ptr<Snapshot> of(LayoutPtr layout, std::vector<BlockPtr> blocks);

  Manifest manifest;
  std::vector<BlockPtr> blocks;  ///< Null for those that are still to come.
  std::size_t missing = 0;
};

using SnapshotPtr = std::shared_ptr<const Snapshot>;

}  // namespace ferrule::publishing
