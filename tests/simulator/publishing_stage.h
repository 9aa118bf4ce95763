// One topic with its processes, and the steps of which its scenarios are made.
#pragma once

#include "tests/simulator/publishing_judge.h"

namespace ferrule::simulator {

class PublishingStage {
 public:
  struct Shape {
    Duration crossing{};  ///< In which a healthy link carries the model.
    std::size_t least_chunks = 8;
    bool is_feed = false;
  };

  /// Draws the model, the shards and the sites.
  PublishingStage(World& world, Shape shape);

  SubscriberProcess& add_subscriber(Place place, double slowdown = 1);
  /// With other tensors.
  SubscriberProcess& add_stranger(Place place);
  /// It takes the place of that shard's last publisher, which publishes no more.
  PublisherProcess& add_publisher(std::uint32_t shard, Place place);
  /// The next revision, with so many values changed or all. A feed gets another tensor instead.
  /// Each shard publishes it within `spread`, or as soon as it can.
  void publish(std::optional<std::size_t> values, Duration spread);

  void pass(Duration time);
  /// False if `limit` passed first.
  bool await(Duration limit, const std::function<bool()>& condition);
  /// Demands that all who can get the newest revision that survives have it within `limit`.
  void settle(Duration limit);

  FollowerWorld around;
  PublishingJudge judge;
  const bool is_feed;
  const std::uint32_t shards;
  const std::size_t sites;
  Model model;
  double bytes_per_second = 0;
  std::uint64_t revision = 0;
  std::vector<PublisherProcess*> publishers;  ///< The last of each shard.
  std::deque<SubscriberProcess> subscribers;
  std::deque<SubscriberProcess> strangers;
  std::size_t newest = 0;  ///< The ordinal of the last revision that all shards have published.

 private:
  [[nodiscard]] bool can_meet(const Station& one, const Station& other) const;
  [[nodiscard]] bool is_newest_on_offer() const;
  /// Empty if nothing is amiss.
  [[nodiscard]] std::string unsettled() const;

  World& world_;
  std::deque<PublisherProcess> all_publishers_;
  std::vector<PublisherProcess*> authors_;  // Of the newest revision.
  std::vector<TimePoint> last_publish_;     // By shard.
  std::size_t begun_ = 0;                   // Revisions that some shard has published.
  std::size_t begun_with_newest_ = 0;
};

}  // namespace ferrule::simulator
