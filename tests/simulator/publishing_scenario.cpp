// One seed of a topic. Most of them deal faults, and the others measure traffic or pace.
#include <algorithm>

#include "tests/simulator/publishing_stage.h"
#include "tests/simulator/scenario.h"

namespace ferrule::simulator {
namespace {

constexpr std::uint64_t seeds_per_topic = 4;

/// Starts the publishers on site 0, and gives everybody time to open their wires.
void open_topic(PublishingStage& stage) {
  for (std::uint32_t shard = 0; shard < stage.shards; ++shard) stage.add_publisher(shard, {});
  stage.pass(2s);
}

/// Without faults, each link carries a revision about once, and a small change as patches. In the
/// end publishers take over whose clocks are behind.
void play_calm_topic(World& world) {
  Random& random = world.random;
  const Duration crossing = random.one_of<Duration>({20ms, 500ms, 3s, 8s});
  PublishingStage stage(world, {crossing, crossing > 1s ? 100U : 8U});
  for (std::size_t left = 2 + random.below(7); left > 0; --left) {
    stage.add_subscriber({random.below(stage.sites)});
  }
  open_topic(stage);
  std::map<std::string, Bottleneck*> links;
  for (auto& [site, inlet] : stage.around.network.site_inlets) {
    links[fmt::format("the link into site {}", site)] = &inlet;
  }
  for (std::size_t round = 0; round < 3; ++round) {
    constexpr std::size_t few_values = 6;
    constexpr std::size_t most_bytes_per_value = 34;  // Alone in its patch, with the header.
    const bool is_small = round > 0 && random.percent(60);
    stage.publish(is_small ? std::optional(few_values) : std::nullopt, 0s);
    stage.pass(1ms);
    stage.settle(10s + 8 * crossing);
    // What a rival sends after the end still belongs to this revision.
    stage.pass(4 * world.latency + crossing / 4);
    // A small last chunk may travel whole, which is no more than its patch would be.
    const std::size_t once = is_small ? few_values * most_bytes_per_value : stage.model.size();
    const auto check = [&](std::string_view link, std::size_t bytes) {
      if (bytes <= once * 7 / 4) return;
      throw Violation(fmt::format("{}: {} carried {} bytes, where {} would do",
                                  is_small ? "patches" : "once", link, bytes, once));
    };
    std::size_t sent = 0;
    for (PublisherProcess* each : stage.publishers) {
      sent += std::exchange(each->uplink.carried_bytes, 0);
    }
    check("the publisher's link", sent);
    for (const auto& [name, link] : links) check(name, std::exchange(link->carried_bytes, 0));
  }
  if (crossing > 1s) return;
  world.count(Counter::follower_fault_clock_behind);
  for (std::uint32_t shard = 0; shard < stage.shards; ++shard) {
    stage.add_publisher(shard, {}).clock_offset = 0s;
  }
  stage.pass(2s);
  stage.revision = 0;
  stage.publish(std::nullopt, 0s);
  stage.pass(1ms);
  stage.settle(30s);
}

/// A slow or frozen subscriber does not hold those behind it to its pace.
void play_topic_with_a_laggard(World& world) {
  Random& random = world.random;
  const Duration crossing = random.one_of<Duration>({300ms, 1s, 3s});
  PublishingStage stage(world, {crossing, 30});
  stage.around.timeout = 100s;
  const std::size_t count = 2 + random.below(5);
  const std::size_t laggard = random.below(count - 1);
  const bool freezes = random.percent(40);
  for (std::size_t index = 0; index < count; ++index) {
    stage.add_subscriber({}, index == laggard && !freezes ? 100 / to_seconds(crossing) : 1);
    stage.pass(4 * world.latency);
  }
  open_topic(stage);
  stage.publish(std::nullopt, 0s);
  stage.pass(1ms + random.up_to(crossing));
  world.count(freezes ? Counter::follower_fault_freeze : Counter::follower_fault_slow_link);
  if (freezes) world.freeze(stage.subscribers[laggard], 100s);
  const TimePoint deadline = world.now() + 20s + 4 * crossing;
  for (const SubscriberProcess& each : stage.subscribers) {
    if (&each == &stage.subscribers[laggard]) continue;
    if (!stage.await(deadline - world.now(), [&] { return stage.judge.held_by(each) != 0; })) {
      throw Violation(fmt::format("own pace: {} waits for the laggard", each.name));
    }
  }
}

/// Revisions come faster than a download, or than a round trip. All must still finish some.
void play_flooded_topic(World& world) {
  Random& random = world.random;
  world.latency = random.one_of<Duration>({1ms, 40ms, 150ms});
  const Duration crossing = random.one_of<Duration>({50ms, 400ms});
  const Duration interval = random.one_of<Duration>({60ms, 150ms, 300ms});
  PublishingStage stage(world, {crossing});
  // Subscribers that cannot dial one another all ask the publisher, each for another edition.
  const bool are_apart = !world.master_relays && random.percent(50);
  for (std::size_t left = 1 + random.below(7); left > 0; --left) {
    const double slowdown = random.one_of({1, 1, 2, 5});
    stage.add_subscriber({random.below(stage.sites), are_apart ? left : 0}, slowdown);
  }
  open_topic(stage);
  if (interval < 2 * world.latency) world.count(Counter::follower_outran_a_round_trip);
  const auto values = random.one_of<std::optional<std::size_t>>({{}, {}, 20});
  const Duration spread = random.one_of({1, 1, 4}) * interval;
  const TimePoint deadline = world.now() + 60s;
  for (const SubscriberProcess& each : stage.subscribers) {
    while (stage.judge.editions_of(each) < 3) {
      if (world.now() > deadline) {
        throw Violation(fmt::format("starvation: {} finished {} editions in a minute", each.name,
                                    stage.judge.editions_of(each)));
      }
      stage.publish(values, spread);
      stage.pass(interval);
    }
  }
  stage.settle(60s);
}

class FaultyTopic {
 public:
  explicit FaultyTopic(World& world)
      : world_(world),
        random_(world.random),
        stage_(world, {.crossing = crossing_, .is_feed = random_.percent(15)}) {
    stage_.around.timeout = random_.one_of<Duration>({3s, 10s});
  }

  void play() {
    for (std::size_t left = 1 + random_.below(5); left > 0; --left) join();
    for (std::uint32_t shard = 0; shard < stage_.shards; ++shard) {
      stage_.add_publisher(shard, draw_place());
    }
    stage_.pass(1s);
    const Duration interval = random_.one_of<Duration>({100ms, 700ms, 2s});
    const Duration spread = random_.one_of({0, 1, 4}) * interval;
    for (std::size_t left = 2 + random_.below(12); left > 0; --left) {
      if (random_.percent(70)) {
        stage_.publish(random_.one_of<std::optional<std::size_t>>({{}, 0, 3, 30}), spread);
        calm_from(world_.now() + spread);
      }
      stage_.pass(random_.up_to(interval));
      if (random_.percent(60)) deal_fault();
      stage_.pass(random_.up_to(interval));
    }
    stage_.pass(std::max(calm_at_, world_.now()) - world_.now() + 1s);
    stage_.settle(300s);
    // One that has been away may still be on its way back to the master.
    stage_.pass(stage_.around.timeout / 2);
    if (random_.percent(30)) join();
    stage_.settle(300s);
  }

 private:
  void calm_from(TimePoint time) { calm_at_ = std::max(calm_at_, time); }
  Process::State draw_death() {
    return random_.percent(60) ? Process::State::killed : Process::State::vanished;
  }

  Place draw_place() { return {random_.below(stage_.sites), has_homes_ ? random_.below(3) : 0}; }

  void join() {
    if (!stage_.is_feed && random_.percent(10)) return void(stage_.add_stranger(draw_place()));
    const bool is_slow = random_.percent(20);
    if (is_slow) world_.count(Counter::follower_fault_slow_link);
    stage_.add_subscriber(draw_place(), is_slow ? 6 : 1);
  }

  void freeze(FollowerProcess& process) {
    const Duration time = random_.up_to(2 * stage_.around.timeout);
    world_.count(Counter::follower_fault_freeze);
    world_.trace(process.name, "freezes");
    world_.freeze(process, time);
    calm_from(world_.now() + time);
  }

  void deal_fault() {
    const std::size_t kind = random_.below(12);
    const std::size_t count = stage_.subscribers.size();
    SubscriberProcess* subscriber = count > 0 ? &stage_.subscribers[random_.below(count)] : nullptr;
    const auto shard = static_cast<std::uint32_t>(random_.below(stage_.shards));
    if (kind <= 1 || subscriber == nullptr) {
      world_.count(Counter::follower_fault_join);
      join();
    } else if (kind == 2) {
      world_.count(Counter::follower_fault_subscriber_death);
      subscriber->die(draw_death());
    } else if (kind == 3) {
      freeze(*subscriber);
    } else if (kind == 4) {
      freeze(*stage_.publishers[shard]);
    } else if (kind == 5) {
      for (int left = 3; left > 0; --left) stage_.around.network.reset_any();
    } else if (kind == 6) {
      stage_.around.network.corruptions += 2;
    } else if (kind == 7) {
      stage_.around.master.reset_any_line();
    } else if (kind == 8) {
      restart_master();
    } else if (kind == 9) {
      world_.count(Counter::follower_fault_publisher_death);
      stage_.publishers[shard]->die(draw_death());
      if (random_.percent(50)) stage_.add_publisher(shard, draw_place());
    } else {
      restart_trainer(kind == 10);
    }
  }

  void restart_master() {
    const Duration downtime = random_.up_to(3s);
    world_.count(Counter::follower_fault_master_restart);
    world_.trace("master", "restarts");
    stage_.around.master.restart(draw_death(), downtime);
    calm_from(world_.now() + downtime);
  }

  /// New publishers go on from an earlier revision, and reach other values under the same numbers.
  void restart_trainer(bool only_frozen) {
    world_.count(only_frozen ? Counter::follower_fault_replaced_while_frozen
                             : Counter::follower_fault_trainer_restart);
    for (PublisherProcess* each : stage_.publishers) {
      only_frozen ? freeze(*each) : each->die(draw_death());
    }
    has_zombies_ = has_zombies_ || only_frozen;
    stage_.pass(500ms + random_.up_to(random_.one_of({0, 0, 1}) * stage_.around.timeout));
    // Living shards that use one number for two states break the contract of `publish`.
    if (!has_zombies_ || stage_.shards == 1) {
      stage_.revision -= std::min<std::uint64_t>(stage_.revision, random_.below(4));
    }
    if (!stage_.is_feed) stage_.model.change(random_, 30);
    for (std::uint32_t shard = 0; shard < stage_.shards; ++shard) {
      // Some shards take longer to start than others.
      world_.freeze(stage_.add_publisher(shard, draw_place()), random_.up_to(1s));
    }
    calm_from(world_.now() + 1s);
    if (random_.percent(50)) stage_.publish(3, 0s);
    if (!only_frozen || random_.percent(70)) return;
    // The frozen ones may come back to a topic that has gone on, and has no publisher again.
    stage_.pass(1s + 2 * crossing_);
    for (PublisherProcess* each : stage_.publishers) each->die(Process::State::killed);
  }

  World& world_;
  Random& random_;
  const Duration crossing_ = random_.one_of<Duration>({20ms, 500ms, 2s, 5s});
  const bool has_homes_ = random_.percent(35);
  PublishingStage stage_;
  TimePoint calm_at_{};
  bool has_zombies_ = false;
};

}  // namespace

Report simulate_publishing(std::uint64_t seed, const Settings& settings) {
  if (seed % seeds_per_topic != 0) return {};
  World world(mix(~seed, ~seeds_per_topic), settings.tracing, settings.sabotage);
  world.latency = world.random.one_of<Duration>({100us, 2ms, 40ms});
  world.master_relays = world.random.percent(50);
  const std::size_t theme = world.random.below(8);
  return report_on(world, [&] {
    if (theme == 0) return play_calm_topic(world);
    if (theme == 1) return play_topic_with_a_laggard(world);
    if (theme == 2) return play_flooded_topic(world);
    FaultyTopic(world).play();
  });
}

}  // namespace ferrule::simulator
