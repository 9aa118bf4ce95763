// The side of a publisher: it offers its snapshots to the master, which makes an edition of a
// revision that all shards offer.
//
// It keeps all that it has offered until the master has answered, and the edition's snapshot until
// there is another edition. Those that come meanwhile are skipped, but for the newest.
//
// Shards that are out of step, or that publish faster than the master answers, may never offer the
// same newest revision. So each also offers a *landmark*: one of the revisions between the edition
// and its newest, chosen by a rule that leads all shards to the same.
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
  void thin_out();
  void offer_newest();

  std::uint32_t shard_;
  std::uint32_t shards_;
  std::vector<Item> recent_;  // The landmark, if there is one, and the newest.
  std::size_t reign_ = 0;     // The revisions that the landmark has outlasted.
  std::uint64_t last_stamp_us_ = 0;
  std::vector<Item> offered_;
  std::uint64_t serial_ = 0;
  Bulletin told_;
  bool has_news_ = false;
};

}  // namespace ferrule::publishing
