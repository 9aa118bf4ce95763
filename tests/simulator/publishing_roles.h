// The applications of a topic: publishers that are handed their shard of a model, and subscribers.
#pragma once

#include "collectives/publishing/publication.h"
#include "collectives/publishing/subscription.h"
#include "tests/simulator/follower_process.h"

namespace ferrule::simulator {

inline constexpr std::size_t model_chunk_bytes = 256;

/// The tensors of a state, as plain bytes.
struct Model {
  void add_tensor(Random& random, std::size_t bytes);
  /// Gives so many values new bits, or all of them.
  void change(Random& random, std::optional<std::size_t> values);
  [[nodiscard]] std::size_t size() const;
  /// Each tensor is cut into equal parts. Chunks that `previous` has as well are patched from it.
  [[nodiscard]] publishing::SnapshotPtr snapshot(std::size_t shard, std::size_t shards,
                                                 const publishing::Snapshot* previous) const;

  std::vector<publishing::Field> fields;
  std::vector<std::string> tensors;
};

class PublisherProcess final : public FollowerProcess {
 public:
  PublisherProcess(FollowerWorld& around, Place where, double bytes_per_second, std::uint32_t shard,
                   std::uint32_t shards)
      : FollowerProcess(around, "pub", where, bytes_per_second),
        publication(*this, shard, shards),
        shard_(shard),
        shards_(shards) {}

  void publish(const Model& model, std::uint64_t revision);

  publishing::Publication publication;
  publishing::SnapshotPtr newest;
  Duration clock_offset = 1h;
  /// What the application does once `open` has returned, which is when a master has taken it in.
  std::vector<Task> after_open;

 private:
  publishing::Follower& follower() override { return publication; }

  std::uint32_t shard_;
  std::uint32_t shards_;
};

class SubscriberProcess final : public FollowerProcess {
 public:
  SubscriberProcess(FollowerWorld& around, Place where, double bytes_per_second, const Model& own,
                    bool takes_any_tensors)
      : FollowerProcess(around, "sub", where, bytes_per_second),
        subscription(*this, {own.snapshot(0, 1, nullptr), takes_any_tensors, around.timeout}) {}

  publishing::Subscription subscription;

 private:
  publishing::Follower& follower() override { return subscription; }
};

}  // namespace ferrule::simulator
