#include "collectives/publishing/server.h"

#include <algorithm>
#include <cstring>

namespace ferrule::publishing {

Bytes encode_edition(const Edition& edition) {
  std::vector words{edition.sequence, edition.revision};
  words.insert(words.end(), edition.roots.begin(), edition.roots.end());
  return copy_of(std::as_bytes(std::span(words)));
}

std::optional<Edition> decode_edition(std::span<const std::byte> bytes) {
  const std::size_t count = bytes.size() / sizeof(Root);
  if (bytes.size() % sizeof(Root) != 0 || count < 2 || count > 2 + max_shards) return std::nullopt;
  std::vector<std::uint64_t> words(count);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  Edition edition{words[0], words[1], {words.begin() + 2, words.end()}};
  if (!edition.is_valid()) return std::nullopt;
  return edition;
}

void Server::stock(std::vector<SnapshotPtr> snapshots, const Edition& latest,
                   std::uint64_t passed) {
  snapshots_ = std::move(snapshots);
  latest_ = latest;
  passed_ = passed;
  std::set<std::uint64_t> kept = outdated_editions();
  while (kept.size() > max_outdated_editions) kept.erase(std::prev(kept.end()));
  for (auto& [place, order] : orders_) {
    if (!order.snapshot || is_stocked(order.snapshot)) continue;
    if (order.snapshot->missing > 0 || !kept.contains(order.wish.sequence)) order.snapshot.reset();
  }
  for (auto& [place, order] : orders_) {
    if (!order.snapshot) take_up(place, order);
  }
}

std::set<std::uint64_t> Server::outdated_editions() const {
  std::set<std::uint64_t> sequences;
  for (const auto& [place, order] : orders_) {
    if (order.snapshot && order.snapshot->missing == 0 && !is_stocked(order.snapshot)) {
      sequences.insert(order.wish.sequence);
    }
  }
  return sequences;
}

bool Server::is_stocked(const SnapshotPtr& snapshot) const {
  return std::ranges::count(snapshots_, snapshot) > 0;
}

SnapshotPtr Server::find(Root root) const {
  SnapshotPtr found;
  const auto consider = [&](const SnapshotPtr& each) {
    if (each && each->manifest.root == root && (!found || each->missing < found->missing)) {
      found = each;
    }
  };
  std::ranges::for_each(snapshots_, consider);
  if (found) return found;
  for (const auto& [place, order] : orders_) consider(order.snapshot);
  return found;
}

bool Server::on_wish(WireId wire, const Frame& wish) {
  if (wish.kind != FrameKind::wish || wish.shard >= max_shards ||
      wish.tag > static_cast<std::uint32_t>(Want::chunks_at_hand) ||
      wish.payload->size() % sizeof(WantedChunk) != 0) {
    return false;
  }
  const Place place{wire, wish.shard};
  if (static_cast<Want>(wish.tag) == Want::nothing) {
    orders_.erase(place);
    return true;
  }
  // The order that it replaces may be all that keeps the snapshot.
  Order order{wish};
  take_up(place, order);
  orders_.insert_or_assign(place, std::move(order));
  return true;
}

void Server::take_up(const Place& place, Order& order) {
  order.snapshot = find(order.wish.root);
  order.owes_manifest = false;
  order.ready.clear();
  order.awaited.clear();
  const auto want = static_cast<Want>(order.wish.tag);
  if (want == Want::nothing) return;
  if (!order.snapshot) {
    const bool is_latest =
        latest_.sequence == passed_ && std::ranges::count(latest_.roots, order.wish.root) > 0;
    if (order.wish.sequence <= passed_ && !is_latest) turn_down(place, order);
    return;
  }
  order.owes_manifest = want == Want::manifest;
  const std::vector<BlockPtr>& blocks = order.snapshot->blocks;
  for (auto rest = order.wish.payload->bytes(); !rest.empty();) {
    WantedChunk chunk;
    std::memcpy(&chunk, rest.data(), sizeof(chunk));
    rest = rest.subspan(sizeof(chunk));
    if (chunk.index >= blocks.size()) continue;
    if (blocks[chunk.index]) {
      order.ready.push_back(chunk);
    } else if (want == Want::chunks) {
      order.awaited.emplace(chunk.index, chunk.base);
    }
  }
}

/// The edition that it names instead stays for the asker's next wish. Otherwise a publisher that is
/// quicker than a round trip would always have moved on.
void Server::turn_down(const Place& place, Order& order) {
  const auto& [wire, shard] = place;
  io_.send(wire, {FrameKind::lack, order.wish.root, order.wish.sequence, shard, 0,
                  encode_edition(latest_)});
  const Root instead = shard < latest_.roots.size() ? latest_.roots[shard] : 0;
  order.wish.root = instead;
  order.wish.sequence = latest_.sequence;
  order.wish.tag = static_cast<std::uint32_t>(Want::nothing);
  order.snapshot = find(instead);
}

void Server::on_block(const Snapshot& snapshot, std::size_t index) {
  for (auto& [place, order] : orders_) {
    if (order.snapshot.get() != &snapshot) continue;
    if (const auto chunk = order.awaited.extract(index)) {
      order.ready.push_back({chunk.mapped(), index});
    }
  }
}

void Server::on_closed(WireId wire) {
  orders_.erase(orders_.lower_bound({wire, 0}), orders_.lower_bound({wire + 1, 0}));
}

void Server::advance() {
  for (auto& [place, order] : orders_) {
    while ((order.owes_manifest || !order.ready.empty()) && io_.has_room(place.first)) {
      send_next(place, order);
    }
  }
}

void Server::send_next(const Place& place, Order& order) {
  const Snapshot& snapshot = *order.snapshot;
  Frame frame{FrameKind::manifest,      snapshot.manifest.root, 0, place.second, 0,
              snapshot.manifest.encoded};
  if (!std::exchange(order.owes_manifest, false)) {
    const WantedChunk chunk = order.ready.front();
    order.ready.pop_front();
    const Block& block = *snapshot.blocks[chunk.index];
    const Bytes patches = block.patches_from(chunk.base);
    frame.kind = patches ? FrameKind::patch : FrameKind::chunk;
    frame.tag = static_cast<std::uint32_t>(chunk.index);
    frame.payload = patches ? patches : block.bytes;
  }
  io_.send(place.first, frame);
}

}  // namespace ferrule::publishing
