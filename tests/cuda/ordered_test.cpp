// Calls that are ordered on a stream. These run on the mock, and on a GPU if there is one.
#include "tests/cuda/ordered.h"

#include <barrier>
#include <cmath>
#include <future>
#include <thread>

#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

constexpr std::size_t queued_words = sanitized ? 200'001 : 1'000'001;

TEST_F(Ordered, EveryCollectiveMixesWithHostAndBlockingPeers) {
  Cluster cluster;
  cluster.options.transport = Transport::tcp;
  cluster.options.reactors = 2;
  cluster.spawn_group(3, [](Communicator& comm) {
    const OwnStream own;
    std::uint32_t seed = 0;
    for (const Collective collective : all_collectives) {
      for (const std::size_t count :
           {std::size_t{0}, std::size_t{3}, std::size_t{5000}, queued_words / 2}) {
        // Each rank gets each way of calling, as the root and otherwise.
        for (int turn = 0; turn < (count > 5000 ? 2 : 6); ++turn) {
          ++seed;
          Trial trial({collective, count, turn % 2 == 0, seed % 4 == 0, turn / 2, seed}, comm);
          const auto way = (comm.rank() + seed / 2 + turn) % 4;
          auto buffer = to_device(trial.memory());
          if (way > 0) trial.lend_from_device(buffer.device_data());
          ASSERT_TRUE(
              succeeds(trial.submit(comm, way > 1 ? ordered_on(own) : CallOptions()).wait()));
          if (way > 0) trial.memory() = to_host(buffer);
          ASSERT_TRUE(trial.has_result());
        }
      }
    }
  });
}

TEST_F(Ordered, CallsOnOneBufferReturnAtOnceAndHoldTheStream) {
  constexpr int calls_queued = 20;
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    auto buffer = to_device(ramp(queued_words, comm.rank() + 1));
    auto seen_behind = to_device(ramp(queued_words, 0));
    const OwnStream own;
    if (comm.rank() == 1) cluster.await_flag(0);
    std::deque<Pending> calls;
    for (int call = 0; call < calls_queued; ++call) {
      calls.push_back(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)));
    }
    enqueue_copy(seen_behind, buffer, own);
    if (comm.rank() == 0) {
      EXPECT_FALSE(calls.front().ready_within(20ms));
      EXPECT_FALSE(own.idle());
      // The whole queue has one call's memory.
      EXPECT_EQ(comm.statistics().pinned_bytes, (34U + 16) << 20);
      cluster.flags[0] = 1;
    }
    own.synchronize();
    EXPECT_TRUE(to_host(seen_behind) == ramp(queued_words, 3 << (calls_queued - 1)));
    for (const Pending& call : calls) eventually([&] { return call.ready(); });
    expect_success(calls);
  });
}

TEST_F(Ordered, AnInputAndItsFactorAreReadInTheOrderOfTheStream) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    const auto produced = to_device(ramp(queued_words, 1));
    const auto produced_factor = to_device(std::vector<std::uint32_t>{comm.rank() + 5U});
    auto buffer = to_device(ramp(queued_words, 77));
    auto factor = to_device(std::vector<std::uint32_t>{0});
    comm.reserve_pinned(0, 8 << 20).value();
    HeldStream held;
    enqueue_copy(buffer, produced, held);
    enqueue_copy(factor, produced_factor, held);
    Pending pending = comm.all_reduce(borrow_mut(buffer), Op::premul_sum,
                                      ordered_on(held, {.factor = borrow(factor)}));
    // The other peer is not held, so its slices arrive before this stream has come to the call.
    if (comm.rank() == 0) {
      cluster.await_flag(0);
      EXPECT_FALSE(pending.ready_within(20ms));
    }
    held.open();
    cluster.flags[0] = 1;
    EXPECT_TRUE(succeeds(std::move(pending).wait()));
    EXPECT_TRUE(to_host(buffer) == ramp(queued_words, 11));
  });
}

TEST_F(Ordered, AQuantisedCallGivesTheBitsOfHostBuffers) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<float> values(queued_words / 4);
    for (float angle = 7.0F * static_cast<float>(comm.rank()); float& value : values) {
      value = std::sin(angle += 1);
    }
    std::vector<float> lost(values.size(), 0.001F);
    auto on_device = to_device(values);
    auto lost_on_device = to_device(lost);
    const OwnStream own;
    const auto keeping = [](BorrowMut residual) {
      return CallOptions{.quantize = {Codec::int8, {}, residual}};
    };
    std::deque<Pending> calls;
    for (int round = 0; round < 2; ++round) {
      calls.push_back(comm.all_reduce(borrow_mut(on_device), Op::avg,
                                      ordered_on(own, keeping(borrow_mut(lost_on_device)))));
      comm.all_reduce(borrow_mut(values), Op::avg, keeping(borrow_mut(lost))).wait().value();
    }
    expect_success(calls);
    EXPECT_TRUE(to_host(on_device) == values);
    EXPECT_TRUE(to_host(lost_on_device) == lost);
  });
}

TEST_F(Ordered, NothingIsPinnedWhileAStreamWaits) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    const OwnStream own;
    auto small = to_device(ramp(9, comm.rank() + 1));
    auto large = to_device(ramp((11 << 19) + 1, comm.rank() + 1));
    if (comm.rank() == 1) cluster.await_flag(0);
    std::deque<Pending> calls;
    calls.push_back(comm.all_reduce(borrow_mut(small), Op::sum, ordered_on(own)));
    const std::uint64_t pinned = comm.statistics().pinned_bytes;
    calls.push_back(comm.all_reduce(borrow_mut(large), Op::sum, ordered_on(own)));
    if (comm.rank() == 0) {
      comm.reserve_pinned(0, 30 << 20).value();
      EXPECT_EQ(comm.statistics().pinned_bytes, pinned);
      cluster.flags[0] = 1;
    }
    expect_success(calls);
    EXPECT_EQ(to_host(small), ramp(9, 3));
    EXPECT_TRUE(to_host(large) == ramp(large.size(), 3));

    // The next call finds no stream waiting, and its copies span the old pin and the new one.
    comm.all_reduce(borrow_mut(large), Op::sum, ordered_on(own)).wait().value();
    EXPECT_EQ(comm.statistics().pinned_bytes, pinned + (16 << 20));
    EXPECT_TRUE(to_host(large) == ramp(large.size(), 6));
  });
}

TEST_F(Ordered, PeersOnThreadsOfOneProcessOutgrowThePinnedMemory) {
  if (devices < 3) GTEST_SKIP() << "each thread needs a device";
  Cluster cluster;
  cluster.spawn([&] {
    constexpr std::size_t count = 3 << 20;
    std::barrier together(3);
    std::deque<std::jthread> threads;
    for (int rank = 0; rank < 3; ++rank) {
      threads.emplace_back([&, rank] {
        Communicator comm = Communicator::join(cluster.options_for(rank, 3)).value();
        auto buffer = to_device(ramp(count, rank + 1), rank);
        const OwnStream own(rank);
        std::deque<Pending> calls;
        for (int call = 0; call < 2; ++call) {
          calls.push_back(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)));
        }
        expect_success(calls);
        EXPECT_TRUE(to_host(buffer) == ramp(count, 18));
        together.arrive_and_wait();
      });
    }
  });
}

TEST_F(Ordered, ABatchLetsTwoPeersSendFirst) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    const int other = 1 - comm.rank();
    auto sent = to_device(ramp(queued_words, comm.rank() + 1));
    auto received = to_device(ramp(queued_words, 0));
    auto own_copy = to_device(ramp(queued_words, 0));
    const OwnStream own;
    std::deque<Pending> calls;
    {
      const StreamBatch batch;
      {
        const StreamBatch nested;
        calls.push_back(comm.send({borrow(sent), other}, ordered_on(own)));
        calls.push_back(comm.send({borrow(sent), comm.rank()}, ordered_on(own)));
      }
      calls.push_back(comm.receive({borrow_mut(received), other}, ordered_on(own)));
      calls.push_back(comm.receive({borrow_mut(own_copy), comm.rank()}, ordered_on(own)));
    }
    // It goes back where it came from.
    const Send sends[] = {{borrow(received), other}};
    const Receive receives[] = {{borrow_mut(sent), other}};
    for (const auto& each : comm.exchange(sends, receives, ordered_on(own))) {
      EXPECT_TRUE(succeeds(each));
    }
    expect_success(calls);
    EXPECT_TRUE(to_host(received) == ramp(queued_words, other + 1));
    EXPECT_TRUE(to_host(own_copy) == ramp(queued_words, comm.rank() + 1));
    EXPECT_TRUE(to_host(sent) == ramp(queued_words, comm.rank() + 1));

    const StreamBatch still_open;
    EXPECT_TRUE(succeeds(comm.all_reduce(borrow_mut(sent), Op::sum, ordered_on(own)).wait()));
    EXPECT_TRUE(to_host(sent) == ramp(queued_words, 3));
  });
}

TEST_F(Ordered, OneThreadDrivesThreePeersOnOneDevice) {
  Cluster cluster;
  cluster.spawn([&] {
    std::deque<std::future<Result<Communicator>>> joins;
    for (int rank = 0; rank < 3; ++rank) {
      joins.push_back(std::async(Communicator::join, cluster.options_for(rank, 3)));
    }
    std::vector<Communicator> peers;
    std::vector<DeviceBuffer<std::uint32_t>> buffers;
    for (auto& join : joins) {
      peers.push_back(join.get().value());
      buffers.push_back(to_device(ramp(queued_words, peers.size())));
    }
    const OwnStream streams[2];
    std::deque<Pending> calls;
    for (int round = 0; round < 3; ++round) {
      const StreamBatch batch;
      for (int rank = 0; rank < 3; ++rank) {
        calls.push_back(peers[rank].all_reduce(borrow_mut(buffers[rank]), Op::sum,
                                               ordered_on(streams[rank % 2])));
      }
    }
    expect_success(calls);
    for (const auto& buffer : buffers) EXPECT_TRUE(to_host(buffer) == ramp(queued_words, 54));
  });
}

TEST_F(Ordered, ADeathReleasesTheStreamAndKeepsTheInputOrIsRetried) {
  for (const OnPeerLoss policy : {OnPeerLoss::fail, OnPeerLoss::retry}) {
    Cluster cluster;
    const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 2 * queued_words, true});
    const auto peers = cluster.spawn_group(3, [policy](Communicator& comm) {
      auto buffer = to_device(ramp(3 * queued_words, comm.rank() + 1));
      const OwnStream own;
      std::deque<Pending> calls;
      for (int call = 0; call < 3; ++call) {
        calls.push_back(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own, {policy})));
      }
      own.synchronize();
      const bool retries = policy == OnPeerLoss::retry;
      EXPECT_TRUE(to_host(buffer) == ramp(buffer.size(), retries ? 12 : comm.rank() + 1));
      for (Pending& call : calls) {
        const auto outcome = std::move(call).wait();
        EXPECT_TRUE(retries ? succeeds(outcome) : fails(outcome, ErrorCode::peer_lost));
      }
    });
    cluster.await_flag(0);
    cluster.kill(peers[2]);
  }
}

TEST_F(Ordered, EveryCollectiveThatFailsInPlaceKeepsItsInput) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    const OwnStream own;
    std::uint32_t seed = 0;
    for (const Collective collective : all_collectives) {
      for (const std::size_t count : {std::size_t{2}, std::size_t{5000}}) {
        if (comm.rank() == 2) {
          EXPECT_TRUE(fails(comm.refuse("a test").wait(), ErrorCode::invalid_argument));
          continue;
        }
        Trial trial({collective, count, true, false, 0, ++seed}, comm);
        const auto before = trial.memory();
        auto buffer = to_device(before);
        trial.lend_from_device(buffer.device_data());
        EXPECT_TRUE(fails(trial.submit(comm, ordered_on(own)).wait(), ErrorCode::mismatch));
        trial.memory() = to_host(buffer);
        EXPECT_TRUE(trial.has_input());
        EXPECT_TRUE(collective != Collective::broadcast || trial.memory() == before);
      }
    }
    expect_working(comm);
  });
}

TEST_F(Ordered, AnAbortOrATimeoutReleasesTheStream) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    if (comm.rank() == 1) return cluster.await_flag(0);
    auto buffer = to_device(ramp(queued_words, 1));
    auto inbox = to_device(ramp(9, 1));
    const OwnStream own;
    Pending late = comm.receive({borrow_mut(inbox), 1}, ordered_on(own, {.timeout = 20ms}));
    own.synchronize();
    EXPECT_TRUE(fails(std::move(late).wait(), ErrorCode::timeout));

    Pending first = comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own));
    Pending second = comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own));
    std::jthread watchdog([&] {
      EXPECT_FALSE(own.idle());
      comm.abort();
    });
    own.synchronize();
    for (Pending* call : {&first, &second}) {
      EXPECT_TRUE(fails(std::move(*call).wait(), ErrorCode::outcome_unknown, {"aborted"}));
    }
    EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)).wait(),
                      ErrorCode::outcome_unknown));
    EXPECT_TRUE(own.idle());
    EXPECT_TRUE(to_host(buffer) == ramp(queued_words, 1));
    cluster.flags[0] = 1;
  });
}

TEST_F(Ordered, APeerThatLeavesOnFailurePassesNoUndefinedValuesOn) {
  Cluster cluster;
  const auto peers = cluster.spawn_group(3, [&](Communicator& comm) {
    if (comm.rank() == 0) return cluster.await_flag(1);
    if (comm.rank() == 2) {
      auto inbox = ramp(9, 1);
      Pending receiving = comm.receive({borrow_mut(inbox), 1});
      ++cluster.flags[0];
      EXPECT_TRUE(fails(std::move(receiving).wait(), ErrorCode::peer_lost));
      EXPECT_EQ(inbox, ramp(9, 1));
      return;
    }
    auto buffer = to_device(ramp(9, 1));
    const OwnStream own;
    const CallOptions options = ordered_on(own, {.leave_on_failure = true});
    EXPECT_TRUE(fails(comm.send({borrow(buffer), 3}, options).wait(), ErrorCode::invalid_argument));
    Pending receiving = comm.receive({borrow_mut(buffer), 0}, options);
    Pending passing_on = comm.send({borrow(buffer), 2}, options);
    ++cluster.flags[0];
    own.synchronize();
    EXPECT_TRUE(receiving.ready());
    EXPECT_TRUE(fails(std::move(receiving).wait(), ErrorCode::peer_lost));
    EXPECT_TRUE(fails(std::move(passing_on).wait(), ErrorCode::outcome_unknown,
                      {"left the group after a failure", "receive from rank 0"}));
  });
  cluster.await_flag(0, 2);
  cluster.kill(peers[0]);
}

TEST_F(Ordered, AStreamThatIsStuckHangsNeitherWaitNorClose) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto buffer = to_device(ramp(queued_words, 1));
    comm.reserve_pinned(0, 8 << 20).value();
    {
      const HeldStream held;
      std::deque<Pending> calls;
      for (int call = 0; call < 100; ++call) {
        calls.push_back(comm.all_reduce(borrow_device_mut(buffer.device_data(), 5000), Op::sum,
                                        ordered_on(held, {.timeout = 50ms})));
      }
      for (Pending& call : calls) EXPECT_TRUE(fails(std::move(call).wait(), ErrorCode::timeout));
      comm.close();
    }
    // The stream went through the calls afterwards, and their memory was still there.
    EXPECT_TRUE(to_host(buffer) == ramp(queued_words, 1));
  });
}

TEST_F(Ordered, MixingWithBlockingCallsIsRefusedWhereItCouldGoWrong) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto buffer = to_device(ramp(9, 1));
    auto other = to_device(ramp(9, 2));
    const OwnStream own;
    Pending blocking = comm.all_reduce(borrow_mut(other), Op::sum);
    EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)).wait(),
                      ErrorCode::invalid_argument, {"stream-ordered", "not been waited for"}));
    std::move(blocking).wait().value();

    Communicator second = comm.split(0, 0).value();
    Pending reading = second.send({borrow(buffer), 0});
    EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)).wait(),
                      ErrorCode::invalid_argument, {"overlaps"}));
    second.receive({borrow_mut(other), 0}).wait().value();
    std::move(reading).wait().value();

    // The other way round, the stream keeps the two apart.
    const StreamBatch batch;
    Pending ordered =
        comm.all_reduce(borrow_mut(buffer), Op::premul_sum, ordered_on(own, {.scale = 2}));
    comm.all_reduce(borrow_mut(buffer), Op::premul_sum, {.scale = 3, .stream = own.stream})
        .wait()
        .value();
    EXPECT_TRUE(succeeds(std::move(ordered).wait()));
    EXPECT_EQ(to_host(buffer), ramp(9, 6));
    EXPECT_TRUE(fails(comm.reserve_pinned(0, std::size_t{9} << 30), ErrorCode::invalid_argument,
                      {"limit is 8 GiB"}));
    EXPECT_TRUE(fails(comm.reserve_pinned(999, 1), ErrorCode::system, {"device 999"}));
    expect_working(comm);
  });
}

TEST_F(Ordered, ACapturedStreamIsRefused) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto buffer = to_device(ramp(9, 1));
    const OwnStream own;
    EXPECT_CUDA(cuStreamBeginCapture(own.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)).wait(),
                      ErrorCode::invalid_argument, {"CUDA graph"}));
    CUgraph graph = nullptr;
    EXPECT_CUDA(cuStreamEndCapture(own.stream, &graph));
  });
}

TEST_F(Ordered, AForkedChildDropsACallWithoutItsPinnedMemory) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto buffer = to_device(ramp(9, 1));
    const OwnStream own;
    Pending pending = comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own));
    eventually([&] { return pending.ready(); });
    Pending unmatched = comm.receive({borrow_mut(buffer), 0}, ordered_on(own));
    const pid_t child = ::fork();
    if (child == 0) {
      const bool answered = pending.ready() && unmatched.ready_within(60s) &&
                            fails(std::move(unmatched).wait(), ErrorCode::closed, {"parent"});
      std::ignore = std::move(pending).wait();
      { const Communicator dropped = std::move(comm); }
      ::_exit(answered ? 0 : 1);
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    comm.abort();
    EXPECT_TRUE(succeeds(std::move(pending).wait()));
  });
}

}  // namespace
}  // namespace ferrule::test
