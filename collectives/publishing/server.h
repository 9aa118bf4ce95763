// Answers the wishes of other followers. Publishers and subscribers serve alike.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "collectives/publishing/follower_io.h"
#include "collectives/publishing/snapshot.h"

namespace ferrule::publishing {

/// Editions that the owner has left behind stay while they are being downloaded, or a slow
/// subscriber would never finish one. The oldest so many stay, so that each gets its turn.
inline constexpr std::size_t max_outdated_editions = 2;

/// The payload of a `lack`, and its parser. That gives nothing for a malformed one.
Bytes encode_edition(const Edition& edition);
std::optional<Edition> decode_edition(std::span<const std::byte> bytes);

class Server {
 public:
  explicit Server(FollowerIo& io) : io_(io) {}

  /// What the owner has, whole or in part, and the latest edition that it has taken up. An asker
  /// whose edition is not to be had here is told of that one. But a wish waits if its edition
  /// comes after `passed`, or is that latest one, since the owner may yet get it.
  void stock(std::vector<SnapshotPtr> snapshots, const Edition& latest, std::uint64_t passed);
  void on_block(const Snapshot& snapshot, std::size_t index);
  /// False if the frame is malformed.
  bool on_wish(WireId wire, const Frame& wish);
  void on_closed(WireId wire);
  /// Sends as much as the wires take.
  void advance();

  /// The editions that it keeps for others alone.
  [[nodiscard]] std::set<std::uint64_t> outdated_editions() const;

 private:
  using Place = std::pair<WireId, std::uint32_t>;  // With the shard.

  /// It lasts until the next wish, and keeps its snapshot alive.
  struct Order {
    Frame wish;
    SnapshotPtr snapshot{};  ///< Null while the owner has yet to get its manifest.
    bool owes_manifest = false;
    std::deque<WantedChunk> ready{};
    std::map<std::uint64_t, Hash> awaited{};
  };

  [[nodiscard]] SnapshotPtr find(Root root) const;
  [[nodiscard]] bool is_stocked(const SnapshotPtr& snapshot) const;
  void take_up(const Place& place, Order& order);
  void turn_down(const Place& place, Order& order);
  void send_next(const Place& place, Order& order);

  FollowerIo& io_;
  std::vector<SnapshotPtr> snapshots_;
  Edition latest_;
  std::uint64_t passed_ = 0;
  std::map<Place, Order> orders_;
};

}  // namespace ferrule::publishing
