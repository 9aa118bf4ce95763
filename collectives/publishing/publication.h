// The side of a publisher: it offers its snapshots to the master, which makes an edition of a
// revision that all shards offer.
//
// It keeps all that it has offered until the master has answered, so an edition never names a
// snapshot that is gone. Those that come meanwhile are skipped, but for the newest.
#pragma once

#include "collectives/publishing/follower.h"

namespace ferrule::publishing {

class Publication final : public Follower {
 public:
  Publication(FollowerIo& io, std::uint32_t shard, std::uint32_t shards)
      : Follower(io), shard_(shard), shards_(shards) {}

  void add(SnapshotPtr snapshot, std::uint64_t revision, std::uint64_t stamp_us);

  void describe(Follow& follow) const override;
  void on_bulletin(const Bulletin& bulletin) override;
  bool on_answer(WireId, const Frame&, TimePoint) override { return false; }
  TimePoint advance(TimePoint now) override;

  [[nodiscard]] std::size_t subscribers() const { return told_.subscribers; }
  /// Whether the newest snapshot would outlive this publisher, or nobody is there to want it.
  [[nodiscard]] bool is_handed_over() const;

 private:
  struct Item {
    SnapshotOffer offer;
    SnapshotPtr snapshot;

    bool operator==(const Item&) const = default;
  };

  [[nodiscard]] bool is_of_edition(const Item& item) const;
  void offer_newest();

  std::uint32_t shard_;
  std::uint32_t shards_;
  std::vector<Item> recent_;
  std::vector<Item> offered_;
  std::uint64_t serial_ = 0;
  Bulletin told_;
  bool has_news_ = false;
};

}  // namespace ferrule::publishing
