#include "collectives/publishing/snapshot.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "simd/patch.h"

namespace ferrule::publishing {
namespace {

/// It crosses the wire as it is stored, followed by `size` bytes of patch.
struct PatchHeader {
  Hash base;
  std::uint32_t size = 0;
  std::uint32_t width = 0;
};

PatchHeader header_of(std::span<const std::byte> patch) {
  PatchHeader header;
  std::memcpy(&header, patch.data(), sizeof(header));
  return header;
}

/// Drops the oldest patches, for which the whole block is the better answer.
void trim(Block& block) {
  std::size_t kept = 0;
  std::size_t bytes = 0;
  for (auto patch = block.history.rbegin(); patch != block.history.rend(); ++patch, ++kept) {
    bytes += (*patch)->size();
    if (kept == max_history || bytes >= block.bytes->size()) break;
  }
  block.history.erase(block.history.begin(),
                      block.history.end() - static_cast<std::ptrdiff_t>(kept));
}

}  // namespace

BlockPtr Block::of(Bytes bytes) {
  const Hash hash = simd::hash_of(bytes->bytes());
  return std::make_shared<const Block>(Block{hash, std::move(bytes)});
}

BlockPtr Block::after(const BlockPtr& previous, std::span<const std::byte> bytes,
                      std::size_t width) {
  const Hash hash = simd::hash_of(bytes);
  if (previous && previous->hash == hash) return previous;
  Block block{hash, copy_of(bytes)};
  if (previous && bytes.size() > sizeof(PatchHeader)) {
    const Memory room = allocate_or_throw(bytes.size());
    const auto size = simd::make_patch(previous->bytes->bytes(), bytes, width,
                                       room.bytes().subspan(sizeof(PatchHeader)));
    if (size) {
      const PatchHeader header{previous->hash, static_cast<std::uint32_t>(*size),
                               static_cast<std::uint32_t>(width)};
      std::memcpy(room.data(), &header, sizeof(header));
      block.history = previous->history;
      block.history.push_back(copy_of(room.bytes().first(sizeof(header) + *size)));
      trim(block);
    }
  }
  return std::make_shared<const Block>(std::move(block));
}

BlockPtr Block::patched(const Block& base, std::span<const std::byte> patches) {
  Bytes values = copy_of(base.bytes->bytes());
  std::vector<Bytes> history = base.history;
  for (std::size_t count = 0; !patches.empty(); ++count) {
    if (count == max_history || patches.size() < sizeof(PatchHeader)) return nullptr;
    const PatchHeader header = header_of(patches);
    const auto body = patches.subspan(sizeof(header));
    if ((count == 0 && header.base != base.hash) || header.size > body.size() ||
        !std::has_single_bit(header.width) || header.width > 8 ||
        !simd::apply_patch(values->bytes(), header.width, body.first(header.size))) {
      return nullptr;
    }
    history.push_back(copy_of(patches.first(sizeof(header) + header.size)));
    patches = body.subspan(header.size);
  }
  const Hash hash = simd::hash_of(values->bytes());
  Block block{hash, std::move(values), std::move(history)};
  trim(block);
  return std::make_shared<const Block>(std::move(block));
}

Bytes Block::patches_from(Hash base) const {
  const auto first = std::find_if(history.rbegin(), history.rend(), [&](const Bytes& patch) {
    return header_of(patch->bytes()).base == base;
  });
  if (first == history.rend()) return nullptr;
  if (first == history.rbegin()) return *first;
  std::vector<std::byte> all;
  for (const Bytes& patch : std::span(std::prev(first.base()), history.end())) {
    all.insert(all.end(), patch->bytes().begin(), patch->bytes().end());
  }
  return copy_of(all);
}

std::shared_ptr<Snapshot> Snapshot::of(LayoutPtr layout, std::vector<BlockPtr> blocks) {
  std::vector<Hash> hashes;
  hashes.reserve(blocks.size());
  for (const BlockPtr& block : blocks) hashes.push_back(block->hash);
  return std::make_shared<Snapshot>(
      Snapshot{Manifest::create(std::move(layout), std::move(hashes)), std::move(blocks)});
}

}  // namespace ferrule::publishing
