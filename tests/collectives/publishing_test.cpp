// Publishers and subscribers as real processes. The simulator covers their races.
#include <csignal>
#include <thread>

#include "collectives/api/feed.h"
#include "collectives/calls/loan.h"
#include "collectives/publishing/snapshot.h"
#include "tests/support/weights.h"

namespace ferrule::test {
namespace {

enum PublishingFlag { subscribed, has_first, may_go_on, has_last };

/// A publisher that serves until the test ends.
pid_t spawn_publisher(Cluster& cluster, const std::function<void(Publisher&, Weights&)>& body) {
  return cluster.spawn_service([&] {
    Weights weights;
    Publisher publisher = Publisher::open(weights.state, topic_of(cluster)).value();
    body(publisher, weights);
    ::pause();
  });
}

void publish_version(Publisher& publisher, Weights& weights, std::uint32_t version) {
  weights.become(version);
  publisher.publish(weights.state).value();
}

TEST(Publishing, ASnapshotIsOfTheMomentOfTheCallAndComesOnlyWithUpdate) {
  for (const MasterOptions& master : {MasterOptions(), with_secret}) {
    Cluster cluster(master);
    cluster.spawn([&] {
      Weights ours(0);
      Weights theirs(7);
      Subscriber subscriber = Subscriber::open(ours.state, topic_of(cluster)).value();
      EXPECT_FALSE(subscriber.update(ours.state, {.timeout = 1ms}).value());
      Publisher publisher = Publisher::open(theirs.state, topic_of(cluster)).value();
      EXPECT_EQ(publisher.subscribers(), 1U);
      publisher.publish(theirs.state).value();
      theirs.become(8);
      publisher.close();
      EXPECT_TRUE(ours.is(0));
      EXPECT_TRUE(subscriber.update(ours.state).value());
      EXPECT_TRUE(ours.is(7));
      EXPECT_EQ(ours.state.revision(), 7U);
      EXPECT_FALSE(subscriber.update(ours.state).value());
      EXPECT_EQ(subscriber.bytes_received(), publisher.bytes_sent());
      EXPECT_TRUE(fails(publisher.publish(theirs.state), ErrorCode::closed));
    });
  }
}

TEST(Publishing, UpdatesAreWholeAndGoForwardUnderAPublisherThatNeverRests) {
  Cluster cluster;
  spawn_publisher(cluster, [](Publisher& publisher, Weights& weights) {
    for (std::uint32_t version = 1;; ++version) publish_version(publisher, weights, version);
  });
  for (int index = 0; index < 3; ++index) {
    cluster.spawn([&] {
      Weights weights;
      Subscriber subscriber = Subscriber::open(weights.state, topic_of(cluster)).value();
      for (int round = 0; round < 5; ++round) {
        const std::uint64_t before = weights.state.revision();
        ASSERT_TRUE(subscriber.update(weights.state, patiently).value());
        EXPECT_GT(weights.state.revision(), before);
        EXPECT_TRUE(weights.is(weights.state.revision()));
      }
    });
  }
}

TEST(Publishing, SmallChangesTravelAsPatchesAlsoToASubscriberThatStartsLater) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights theirs(1);
    Weights ours(1);
    Publisher publisher = Publisher::open(theirs.state, topic_of(cluster)).value();
    Subscriber subscriber = Subscriber::open(ours.state, topic_of(cluster)).value();
    for (int round = 0; round < 4; ++round) {
      const std::uint64_t before = subscriber.bytes_received();
      if (round > 0) theirs.nudge();
      publisher.publish(theirs.state).value();
      update_to(subscriber, ours, theirs.state.revision());
      EXPECT_TRUE(ours.equals(theirs));
      EXPECT_LT(subscriber.bytes_received() - before, ours.bytes() / (round == 0 ? 1000 : 70));
    }
    publisher.abort();
    Weights late(1);
    Subscriber newcomer = Subscriber::open(late.state, topic_of(cluster)).value();
    update_to(newcomer, late, 4);
    EXPECT_TRUE(late.equals(theirs));
    EXPECT_LT(newcomer.bytes_received(), late.bytes() / 20);
  });
}

TEST(Publishing, ABlockKeepsFewPatchesAndNeverMoreThanItsSize) {
  using publishing::Block;
  for (const std::size_t changes : {1, 300}) {
    std::vector<std::uint16_t> values(2000);
    std::vector blocks{Block::after(nullptr, std::as_bytes(std::span(values)), 2)};
    for (int round = 0; round < 20; ++round) {
      for (std::size_t at = 0; at < changes; ++at) ++values[at];
      blocks.push_back(Block::after(blocks.back(), std::as_bytes(std::span(values)), 2));
    }
    const std::size_t kept = changes == 1 ? publishing::max_history : 4;
    const Block& oldest = *blocks[20 - kept];
    const auto patches = blocks.back()->patches_from(oldest.hash);
    ASSERT_NE(patches, nullptr);
    EXPECT_EQ(Block::patched(oldest, patches->bytes())->hash, blocks.back()->hash);
    EXPECT_EQ(Block::patched(*blocks[0], patches->bytes()), nullptr);
    EXPECT_EQ(blocks.back()->patches_from(blocks[19 - kept]->hash), nullptr);
  }
}

TEST(Publishing, SubscribersPassARevisionOn) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights theirs(1);
    Publisher publisher = Publisher::open(theirs.state, topic_of(cluster)).value();
    std::vector<Weights> weights(4);
    std::vector<Subscriber> subscribers;
    subscribers.reserve(weights.size());
    for (const Weights& each : weights) {
      subscribers.push_back(Subscriber::open(each.state, topic_of(cluster)).value());
    }
    publisher.publish(theirs.state).value();
    for (std::size_t index = 0; index < weights.size(); ++index) {
      update_to(subscribers[index], weights[index], 1);
      EXPECT_TRUE(weights[index].is(1));
    }
    EXPECT_LT(publisher.bytes_sent(), 2 * theirs.bytes());
  });
}

TEST(Publishing, AFrozenOrDeadSubscriberHoldsUpNobodyAndSkipsAheadWhenItWakes) {
  for (const bool dies : {false, true}) {
    Cluster cluster;
    const auto subscribe = [&] {
      Weights weights;
      TopicOptions options = topic_of(cluster);
      options.peer_timeout = 1h;  // The master will not be the one to notice.
      Subscriber subscriber = Subscriber::open(weights.state, options).value();
      ++cluster.flags[subscribed];
      update_to(subscriber, weights, 1);
      ++cluster.flags[has_first];
      update_to(subscriber, weights, 9);
      EXPECT_TRUE(weights.is(9));
      ++cluster.flags[has_last];
    };
    const pid_t first = cluster.spawn(subscribe);
    cluster.await_flag(subscribed);
    cluster.spawn(subscribe);
    spawn_publisher(cluster, [&](Publisher& publisher, Weights& weights) {
      publish_version(publisher, weights, 1);
      cluster.await_flag(may_go_on);
      for (std::uint32_t next = 2; next <= 9; ++next) publish_version(publisher, weights, next);
    });
    cluster.await_flag(has_first, 2);
    dies ? cluster.kill(first) : Cluster::freeze(first);
    ++cluster.flags[may_go_on];
    cluster.await_flag(has_last);
    if (!dies) ::kill(first, SIGCONT);
  }
}

TEST(Publishing, TheLastRevisionOutlivesPublisherAndMasterAndARestartCarriesOn) {
  Cluster cluster;
  const pid_t publisher = cluster.spawn([&] {
    Weights weights(5);
    Publisher first = Publisher::open(weights.state, topic_of(cluster)).value();
    first.publish(weights.state).value();
    ::pause();
  });
  const auto subscribe = [&] {
    Weights weights;
    Subscriber subscriber = Subscriber::open(weights.state, topic_of(cluster)).value();
    update_to(subscriber, weights, 5);
    EXPECT_TRUE(weights.is(5));
    ++cluster.flags[has_first];
    // The trainer has gone back to a checkpoint.
    update_to(subscriber, weights, 3);
    EXPECT_TRUE(weights.is(3));
  };
  cluster.spawn(subscribe);
  cluster.await_flag(has_first);
  cluster.kill(publisher);
  cluster.kill_master();
  cluster.start_master();
  cluster.spawn(subscribe);
  cluster.await_flag(has_first, 2);
  spawn_publisher(cluster,
                  [](Publisher& second, Weights& weights) { publish_version(second, weights, 3); });
}

TEST(Publishing, ANewPublisherTakesThePlaceOfTheOld) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights weights(1);
    Publisher old = Publisher::open(weights.state, topic_of(cluster)).value();
    TopicOptions options = topic_of(cluster);
    options.name = "the successor";
    options.topic = " weights\n";
    Publisher successor = Publisher::open(weights.state, options).value();
    eventually([&] { return !old.publish(weights.state); });
    EXPECT_TRUE(fails(old.publish(weights.state), ErrorCode::closed, {"the successor", "weights"}));
    EXPECT_TRUE(succeeds(successor.publish(weights.state)));
  });
}

TEST(Publishing, OnlyARevisionThatAllShardsHavePublishedArrives) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights whole(1);
    Weights ours;
    const auto matrix = std::span(whole.matrix);
    auto front = matrix.first(300'001);
    auto back = matrix.subspan(front.size());
    SharedState states[] = {
        SharedState::create({{"matrix", borrow_mut(front)}}).value(),
        SharedState::create({{"matrix", borrow_mut(back)}, {"bias", borrow_mut(whole.bias)}})
            .value()};
    std::vector<Publisher> shards;
    for (TopicOptions options = topic_of(cluster); const SharedState& state : states) {
      options.shard = shards.size(), options.shards = 2;
      shards.push_back(Publisher::open(state, options).value());
    }
    const auto publish = [&](int shard, std::uint32_t version) {
      whole.become(version);
      states[shard].set_revision(version);
      shards[shard].publish(states[shard]).value();
    };
    Subscriber subscriber = Subscriber::open(ours.state, topic_of(cluster)).value();
    publish(0, 1), publish(1, 1), publish(0, 2);
    ASSERT_TRUE(subscriber.update(ours.state, patiently).value());
    EXPECT_TRUE(ours.is(1));
    publish(1, 2);
    ASSERT_TRUE(subscriber.update(ours.state, patiently).value());
    EXPECT_TRUE(ours.is(2));
  });
}

TEST(Publishing, OtherTensorsAreNamedAndNothingIsOverwrittenOrHeldUp) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights odd(0, 99);
    Weights fitting;
    Weights theirs(1);
    Subscriber first = Subscriber::open(odd.state, topic_of(cluster)).value();
    Subscriber second = Subscriber::open(fitting.state, topic_of(cluster)).value();
    Publisher publisher = Publisher::open(theirs.state, topic_of(cluster)).value();
    publisher.publish(theirs.state).value();
    EXPECT_TRUE(fails(first.update(odd.state, patiently), ErrorCode::mismatch,
                      {"\"matrix\" is 99 x uint32 on this subscriber", "1000003 x uint32"}));
    EXPECT_TRUE(odd.is(0) && odd.state.revision() == 0);
    update_to(second, fitting, 1);

    Weights right(2, 99);
    publisher = Publisher::open(right.state, topic_of(cluster)).value();
    publisher.publish(right.state).value();
    eventually([&] { return first.update(odd.state).value_or(false); });
    EXPECT_TRUE(odd.is(2));
  });
}

TEST(Publishing, BadInputIsRefusedWithItsCause) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights weights(1, 10);
    Weights other(1, 11);
    const auto with = [&](const std::function<void(TopicOptions&)>& change) {
      TopicOptions options = topic_of(cluster);
      change(options);
      return Publisher::open(weights.state, options);
    };
    const auto invalid = ErrorCode::invalid_argument;
    EXPECT_TRUE(fails(with([](auto& each) { each.topic = "a\nb"; }), invalid, {"`topic`"}));
    EXPECT_TRUE(fails(with([](auto& each) { each.shard = 1; }), invalid, {"shard 1 of 1"}));
    EXPECT_TRUE(fails(with([](auto& each) { each.shards = 257; }), invalid, {"256"}));
    const Descriptor nobody = reserve_port("127.0.0.1");
    EXPECT_TRUE(fails(with([&](auto& each) {
                        each.master = local_address(nobody).text(), each.connect_timeout = 100ms;
                      }),
                      ErrorCode::unreachable, {"no master"}));

    Publisher publisher = with([](auto&) {}).value();
    Subscriber subscriber = Subscriber::open(weights.state, topic_of(cluster)).value();
    EXPECT_TRUE(fails(publisher.publish(other.state), invalid, {"other tensors", "matrix"}));
    EXPECT_TRUE(fails(subscriber.update(other.state), invalid, {"other tensors"}));
    EXPECT_TRUE(fails(subscriber.update(weights.state, {.timeout = -1ms}), invalid, {"negative"}));
  });
}

TEST(Publishing, ARefusedPublishLosesNoEarlierRevision) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights theirs(1, 4'000'000);
    Weights ours(0, 4'000'000);
    Subscriber subscriber = Subscriber::open(ours.state, topic_of(cluster)).value();
    Publisher publisher = Publisher::open(theirs.state, topic_of(cluster)).value();
    for (int revision = 1; revision <= 4; ++revision) {
      theirs.state.set_revision(revision);
      publisher.publish(theirs.state).value();
    }
    const auto loan = Loan::take(std::as_bytes(std::span(theirs.bias)), Loan::Access::write);
    EXPECT_TRUE(fails(publisher.publish(theirs.state), ErrorCode::invalid_argument, {"lent"}));
    publisher.close();
    EXPECT_TRUE(subscriber.update(ours.state).value());
    EXPECT_EQ(ours.state.revision(), 4U);
  });
}

TEST(Publishing, ClosingEndsAWaitAndGivesEverythingBack) {
  Cluster cluster;
  cluster.spawn([&] {
    Weights weights(1, 10);
    std::thread([] {}).join();  // A sanitizer starts a thread of its own with the first.
    const Resources before = Resources::now();
    Publisher publisher = Publisher::open(weights.state, topic_of(cluster)).value();
    Subscriber subscriber = Subscriber::open(weights.state, topic_of(cluster)).value();
    const std::jthread closer([&] { subscriber.close(), publisher.close(); });
    EXPECT_TRUE(fails(subscriber.update(weights.state, patiently), ErrorCode::closed));
    eventually([&] { return Resources::now() == before; });
  });
}

TEST(Publishing, AFeedGrowsAndItsMemberLearnsOfItsFollower) {
  using detail::Feeds;
  Cluster cluster;
  cluster.spawn([&] {
    TopicOptions options = topic_of(cluster);
    EXPECT_EQ(Feeds::find_sponsor(options, "0").value(), "");
    const Communicator member = Communicator::join(cluster.options_for(0)).value();
    EXPECT_EQ(Feeds::wanted_of(member), "");
    options.topic = Feeds::find_sponsor(options, "0").value();
    Weights base(1);
    Subscriber follower = Feeds::follow(base.state, options).value();
    eventually([&] { return Feeds::wanted_of(member) == options.topic; });

    Publisher feed = Feeds::open(member, options).value();
    std::vector<float> mean(1000, 2);
    SharedState more = SharedState::create({{"mean", borrow_mut(mean)}}, 2).value();
    Feeds::append(feed, base.state, nullptr).value();
    Feeds::append(feed, more, nullptr).value();
    EXPECT_TRUE(fails(Feeds::append(feed, more, nullptr), ErrorCode::invalid_argument, {"mean"}));
    eventually([&] { return Feeds::look(follower, 1s).value().revision == 2; });
    Weights copy;
    mean.assign(1000, 0);
    Feeds::read(follower, copy.state, nullptr).value();
    Feeds::read(follower, more, nullptr).value();
    EXPECT_TRUE(copy.is(1) && mean == std::vector<float>(1000, 2));
    EXPECT_LT(follower.bytes_received(), base.bytes() / 100);
    follower.close();
    eventually([&] { return Feeds::wanted_of(member).empty(); });
  });
}

}  // namespace
}  // namespace ferrule::test
