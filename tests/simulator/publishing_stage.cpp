#include "tests/simulator/publishing_stage.h"

#include <algorithm>

namespace ferrule::simulator {

PublishingStage::PublishingStage(World& world, Shape shape)
    : around(world),
      judge(world),
      is_feed(shape.is_feed),
      shards(is_feed ? 1 : world.random.one_of({1, 1, 1, 2, 3})),
      sites(1 + world.random.below(3)),
      publishers(shards),
      world_(world),
      last_publish_(shards) {
  Random& random = world.random;
  model.add_tensor(random,
                   shape.least_chunks * model_chunk_bytes + random.below(8 * model_chunk_bytes));
  for (std::size_t left = random.below(3); left > 0; --left) {
    model.add_tensor(random, random.below(random.one_of<std::size_t>({4, 100, 1000})));
  }
  bytes_per_second = static_cast<double>(model.size()) / to_seconds(shape.crossing);
  for (std::size_t site = 0; site < sites; ++site) {
    around.network.site_inlets[site] = {bytes_per_second};
  }
}

SubscriberProcess& PublishingStage::add_subscriber(Place place, double slowdown) {
  Model own = model;
  if (is_feed || world_.random.percent(70)) own.change(world_.random, std::nullopt);
  SubscriberProcess& added =
      subscribers.emplace_back(around, place, bytes_per_second / slowdown, own, is_feed);
  added.after_turn = [this, &added] { judge.after_turn(added); };
  return added;
}

SubscriberProcess& PublishingStage::add_stranger(Place place) {
  Model own = model;
  own.fields.front().name = "another";
  SubscriberProcess& added = strangers.emplace_back(around, place, bytes_per_second, own, false);
  added.after_turn = [&added] {
    if (added.subscription.holding()) throw Violation("mismatch: other tensors were taken");
  };
  return added;
}

PublisherProcess& PublishingStage::add_publisher(std::uint32_t shard, Place place) {
  PublisherProcess& added =
      all_publishers_.emplace_back(around, place, bytes_per_second, shard, shards);
  added.after_turn = [&added] {
    if (!added.is_listed()) return;
    for (const Task& task : std::exchange(added.after_open, {})) task();
  };
  publishers[shard] = &added;
  return added;
}

void PublishingStage::publish(std::optional<std::size_t> values, Duration spread) {
  if (is_feed) {
    world_.count(Counter::follower_feed_grew);
    model.add_tensor(world_.random, world_.random.below(2 * model_chunk_bytes));
  } else {
    model.change(world_.random, values);
  }
  struct Draft {
    Model model;
    std::uint64_t revision = 0;
    std::vector<PublisherProcess*> authors;
    std::size_t number = 0;
    std::size_t done = 0;
  };
  const auto draft = std::make_shared<Draft>(Draft{model, ++revision, publishers, ++begun_});
  for (std::uint32_t shard = 0; shard < shards; ++shard) {
    last_publish_[shard] =
        std::max(last_publish_[shard], world_.now() + world_.random.up_to(spread));
    const Task task = [this, draft, shard] {
      PublisherProcess& publisher = *draft->authors[shard];
      if (&publisher != publishers[shard]) return;
      publisher.publish(draft->model, draft->revision);
      judge.on_snapshot(publisher, shards > 1);
      if (++draft->done < shards) return;
      newest = judge.on_published(draft->model, draft->revision);
      authors_ = draft->authors;
      begun_with_newest_ = draft->number;
    };
    world_.at(last_publish_[shard], publishers[shard], [task, publisher = publishers[shard]] {
      if (publisher->is_listed() && publisher->after_open.empty()) return task();
      publisher->after_open.push_back(task);
    });
  }
}

void PublishingStage::pass(Duration time) {
  const auto has_passed = std::make_shared<bool>(false);
  world_.after(time, nullptr, [has_passed] { *has_passed = true; });
  while (!*has_passed) world_.run_next_event();
}

bool PublishingStage::await(Duration limit, const std::function<bool()>& condition) {
  const TimePoint deadline = world_.now() + limit;
  while (!condition()) {
    if (world_.now() >= deadline) return false;
    pass(200ms);
  }
  return true;
}

bool PublishingStage::can_meet(const Station& one, const Station& other) const {
  return world_.master_relays || one.place.can_dial(other.place) || other.place.can_dial(one.place);
}

bool PublishingStage::is_newest_on_offer() const {
  return begun_with_newest_ == begun_ && authors_ == publishers &&
         std::ranges::all_of(publishers, &Process::running);
}

std::string PublishingStage::unsettled() const {
  const bool is_on_offer = is_newest_on_offer();
  std::size_t wanted = is_on_offer ? newest : 0;
  std::vector<const Station*> origins;
  // While there are publishers, the master sends nobody to a holder further down the chain.
  for (const PublisherProcess& each : all_publishers_) {
    if (each.running()) origins.push_back(&each);
  }
  for (const SubscriberProcess& each : subscribers) {
    if (each.running()) wanted = std::max(wanted, judge.held_by(each));
  }
  for (const SubscriberProcess& each : subscribers) {
    if (!is_on_offer && each.running() && judge.has_reached(each, wanted)) origins.push_back(&each);
  }
  const auto is_in_reach = [&](const Station& one) {
    return std::ranges::all_of(origins, [&](const Station* each) { return can_meet(one, *each); });
  };
  bool is_held = false;
  for (const SubscriberProcess& each : subscribers) {
    if (!each.running()) continue;
    const std::optional<Error>& obstacle = each.subscription.obstacle();
    if (judge.has_reached(each, wanted)) {
      is_held = true;
      if (is_on_offer && (obstacle || !each.subscription.is_level())) {
        return fmt::format("level: {} has the newest revision, and does not say so", each.name);
      }
    } else if (is_in_reach(each)) {
      return fmt::format("newest revision: {} never got it", each.name);
    } else if (is_on_offer && (!obstacle || obstacle->code != ErrorCode::unreachable)) {
      return fmt::format("out of reach: {} is, and does not say so", each.name);
    }
  }
  if (!is_on_offer) return {};
  for (const SubscriberProcess& each : strangers) {
    const std::optional<Error>& obstacle = each.subscription.obstacle();
    if (is_in_reach(each) && (!obstacle || obstacle->code != ErrorCode::mismatch)) {
      return fmt::format("mismatch: {} does not report it", each.name);
    }
  }
  for (const PublisherProcess* each : publishers) {
    if (is_held && !each->publication.is_handed_over()) {
      return fmt::format("hand-over: {} still waits for it", each->name);
    }
  }
  return {};
}

void PublishingStage::settle(Duration limit) {
  if (!await(limit, [this] { return unsettled().empty(); })) throw Violation(unsettled());
  if (!is_newest_on_offer() && newest != 0) world_.count(Counter::follower_outlived_the_publisher);
  for (const auto* group : {&subscribers, &strangers}) {
    for (const SubscriberProcess& each : *group) {
      const std::optional<Error>& obstacle = each.subscription.obstacle();
      if (!obstacle) continue;
      world_.count(obstacle->code == ErrorCode::mismatch ? Counter::follower_failed_mismatch
                                                         : Counter::follower_failed_unreachable);
    }
  }
}

}  // namespace ferrule::simulator
