// Stream-ordered calls under faults and counts that only the mock can give.
#include <ferrule/c.h>

#include <thread>

#include "tests/cuda/mock/controls.h"
#include "tests/cuda/ordered.h"

namespace ferrule::test {
namespace {

constexpr std::size_t ordered_words = 300'001;

TEST(OrderedOnMock, ProgressNeedsNoCallOfTheDriver) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    CudaMockControls& mock = *cuda_mock_controls();
    mock.blocking_calls = mock.one_queue = 1;
    auto buffer = to_device(ramp(ordered_words, comm.rank() + 1));
    auto spare = std::make_optional(to_device(ramp(1, 1)));
    const OwnStream own;
    if (comm.rank() == 1) cluster.await_flag(0);
    std::deque<Pending> calls;
    for (int call = 0; call < 3; ++call) {
      calls.push_back(comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)));
    }
    // The free holds the driver's lock from before the other peer's first call until the last ends.
    const std::jthread freeing([&] { spare.reset(); });
    if (comm.rank() == 0) {
      eventually([&] { return mock.blocked_calls == 1; });
      EXPECT_FALSE(calls.front().ready_within(120ms));
    }
    const long before = mock.driver_calls;
    cluster.flags[0] = 1;
    eventually([&] { return calls.back().ready(); });
    expect_success(calls);
    // What is left is the end of the free.
    if (comm.rank() == 0) {
      EXPECT_LE(mock.driver_calls - before, 2);
    }
    EXPECT_TRUE(to_host(buffer) == ramp(ordered_words, 12));
  });
}

TEST(OrderedOnMock, TheCopierNeitherPinsNorUnpinsWhileAStreamWaits) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    cuda_mock_controls()->blocking_calls = 1;
    auto inbox = to_device(ramp(9, 0));
    auto outbox = to_device(ramp(9, 5));
    Communicator second = comm.split(0, 0).value();
    expect_device_sum(second, 9);
    if (comm.rank() == 1) {
      comm.receive({borrow_mut(inbox), 0}).wait().value();
      comm.send({borrow(inbox), 0}).wait().value();
      return;
    }
    const OwnStream own;
    Pending answer = comm.receive({borrow_mut(inbox), 1}, ordered_on(own));
    second.close();
    comm.send({borrow(outbox), 1}).wait().value();
    std::move(answer).wait().value();
    EXPECT_EQ(to_host(inbox), ramp(9, 5));
    comm.close();
    EXPECT_EQ(cuda_mock_controls()->pinned_bytes, 0);
  });
}

TEST(OrderedOnMock, AStuckStreamCostsAnotherStreamNoneOfItsTime) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto buffer = to_device(ramp(9, 1));
    comm.reserve_pinned(0, 1).value();
    const HeldStream streams[2];
    for (const HeldStream& held : streams) {
      Pending call =
          comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(held, {.timeout = 1ms}));
      const auto began = std::chrono::steady_clock::now();
      EXPECT_TRUE(fails(std::move(call).wait(), ErrorCode::timeout));
      EXPECT_GE(std::chrono::steady_clock::now() - began, 1s);
    }
  });
}

TEST(OrderedOnMock, AResultThatNeverReachesTheDeviceEndsTheWait) {
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.options.call_timeout = 1500ms;
  cluster.spawn_group(1, [](Communicator& comm) {
    const auto input = ramp(9, 1);
    auto output = to_device(ramp(9, 0));
    const OwnStream own;
    cuda_mock_controls()->hold_copies = 1;
    EXPECT_TRUE(
        fails(comm.all_reduce(borrow(input), borrow_mut(output), Op::sum, ordered_on(own)).wait(),
              ErrorCode::outcome_unknown, {"did not pass a call in time"}));
    cuda_mock_controls()->hold_copies = 0;
  });
}

TEST(OrderedOnMock, AThreadMayEndInsideABatchOfTheCApi) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto output = to_device(ramp(9, 0));
    const OwnStream own;
    std::optional<Pending> call;
    std::thread([&] {
      ferrule_stream_batch_begin();
      // Only its loan keeps the input.
      const auto input = to_device(ramp(9, 1));
      call = comm.all_reduce(borrow(input), borrow_mut(output), Op::sum, ordered_on(own));
    }).join();
    EXPECT_TRUE(succeeds(std::move(*call).wait()));
    EXPECT_EQ(to_host(output), ramp(9, 1));
  });
}

TEST(OrderedOnMock, MoreCallsThanTheLaunchQueueHoldsOnlyDelayTheCaller) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    auto buffer = to_device(ramp(4, comm.rank() + 1));
    const OwnStream own;
    const std::jthread watching([&] {
      if (comm.rank() == 1) return;
      eventually([] { return cuda_mock_controls()->blocked_calls == 1; });
      cluster.flags[0] = 1;
    });
    if (comm.rank() == 1) cluster.await_flag(0);
    std::deque<Pending> calls;
    for (int call = 0; call < 400; ++call) {
      calls.push_back(comm.all_reduce(borrow_mut(buffer), Op::max, ordered_on(own)));
    }
    expect_success(calls);
    EXPECT_EQ(to_host(buffer), ramp(4, 2));
  });
}

TEST(OrderedOnMock, AReserveIsAllThatIsPinnedAndCloseFreesIt) {
  Cluster cluster;
  cluster.spawn([&] {
    const CudaMockControls& mock = *cuda_mock_controls();
    {
      auto buffer = to_device(ramp(ordered_words, 1), 2);
      const OwnStream own(2);
      Communicator comm = Communicator::join(cluster.options_for(0)).value();
      comm.reserve_pinned(2, 4 << 20).value();
      const long pins = mock.pins;
      for (int call = 0; call < 30; ++call) {
        comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own)).wait().value();
      }
      EXPECT_EQ(mock.pins, pins);
      EXPECT_EQ(mock.pageable_copies, 0);
      EXPECT_EQ(mock.streams_created, 1);
    }
    EXPECT_EQ(mock.live_handles, 0);
    EXPECT_EQ(mock.contexts_created[0], 0);
  });
}

TEST(OrderedOnMock, WithoutPinnedMemoryTheThreadWaitsInThePlaceOfTheStream) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    cuda_mock_controls()->refuse_pinning = comm.rank() == 0;
    const int other = 1 - comm.rank();
    auto buffer = to_device(ramp(ordered_words, comm.rank() + 1));
    auto received = to_device(ramp(ordered_words, 0));
    const OwnStream own;
    std::deque<Pending> calls;
    {
      const StreamBatch batch;
      calls.push_back(comm.send({borrow(buffer), other}, ordered_on(own)));
      calls.push_back(comm.receive({borrow_mut(received), other}, ordered_on(own)));
    }
    for (int call = 0; call < 2; ++call) {
      calls.push_back(comm.all_reduce(borrow_mut(received), Op::sum, ordered_on(own)));
    }
    own.synchronize();
    EXPECT_TRUE(to_host(received) == ramp(ordered_words, 6));
    expect_success(calls);
    EXPECT_EQ(cuda_mock_controls()->pageable_copies > 0, comm.rank() == 0);
  });
}

TEST(OrderedOnMock, ARefusedGrowthStillReturnsAtOnce) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    comm.reserve_pinned(0, 0).value();
    cuda_mock_controls()->refuse_pinning = 1;
    auto buffer = to_device(ramp(ordered_words, comm.rank() + 1));
    const OwnStream own;
    if (comm.rank() == 1) cluster.await_flag(0);
    Pending pending = comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own));
    cluster.flags[0] = 1;
    EXPECT_TRUE(succeeds(std::move(pending).wait()));
    EXPECT_TRUE(to_host(buffer) == ramp(ordered_words, 3));
    EXPECT_EQ(cuda_mock_controls()->pageable_copies, 0);
    EXPECT_TRUE(fails(comm.reserve_pinned(0, 1), ErrorCode::system, {"cannot pin"}));
  });
}

TEST(OrderedOnMock, AFailedCopyFailsOnePeerAndIsNamed) {
  for (const long copies : {0, 1}) {
    for (const bool fatal : {false, true}) {
      Cluster cluster;
      cluster.spawn_group(3, [&](Communicator& comm) {
        if (comm.rank() < 2) return expect_to_outlive_rank_2(comm, ordered_words);
        auto buffer = to_device(ramp(ordered_words, 3));
        const OwnStream own;
        cuda_mock_controls()->failure_is_fatal = fatal;
        cuda_mock_controls()->copies_until_failure = copies;
        const auto outcome =
            comm.all_reduce(borrow_mut(buffer), Op::sum, ordered_on(own, retry)).wait();
        // A load that is refused ends the call before the others hear of it.
        const ErrorCode code =
            copies == 0 && !fatal ? ErrorCode::system : ErrorCode::outcome_unknown;
        const bool may_show_at_once = copies == 0 && fatal && fails(outcome, ErrorCode::system);
        EXPECT_TRUE(fails(outcome, may_show_at_once ? ErrorCode::system : code,
                          {"CUDA cannot", "has left the group"}));
        if (fatal) return;
        own.synchronize();
        comm.close();
        EXPECT_EQ(cuda_mock_controls()->pinned_bytes, 0);
      });
    }
  }
}

TEST(OrderedOnMock, TheCApiOrdersAndBatches) {
  Cluster cluster;
  for (int rank = 0; rank < 2; ++rank) {
    cluster.spawn([&] {
      ferrule_join_options joining;
      ferrule_join_options_init(&joining, sizeof joining);
      joining.master = cluster.options.master.c_str();
      joining.min_peers = 2;
      joining.port = 0;
      ferrule_communicator* comm = nullptr;
      ASSERT_EQ(ferrule_join(&joining, &comm), FERRULE_OK);
      const int other = 1 - ferrule_rank(comm);
      auto sent = to_device(ramp(9, ferrule_rank(comm) + 1));
      auto received = to_device(ramp(9, 0));
      const auto lend = [](DeviceBuffer<std::uint32_t>& buffer) {
        return ferrule_buffer{buffer.device_data(), 9, FERRULE_UINT32, FERRULE_MEMORY_DEVICE};
      };
      ASSERT_EQ(ferrule_reserve_pinned(comm, 0, 1 << 20), FERRULE_OK);
      const OwnStream own;
      ferrule_call_options options;
      ferrule_call_options_init(&options, sizeof options);
      options.stream = own.stream;
      options.stream_ordered = true;

      ferrule_stream_batch_begin();
      ferrule_pending* calls[3] = {ferrule_send(comm, lend(sent), other, 0, &options),
                                   ferrule_receive(comm, lend(received), other, 0, &options)};
      EXPECT_EQ(ferrule_stream_batch_end(), FERRULE_OK);
      std::uint32_t factor = other + 10;
      options.factor = {&factor, 1, FERRULE_UINT32, FERRULE_MEMORY_HOST};
      calls[2] =
          ferrule_all_reduce(comm, lend(received), lend(received), FERRULE_PREMUL_SUM, &options);
      own.synchronize();
      EXPECT_EQ(to_host(received), ramp(9, 1 * 10 + 2 * 11));
      for (ferrule_pending* call : calls) EXPECT_EQ(ferrule_wait(call, nullptr), FERRULE_OK);
      EXPECT_EQ(ferrule_stream_batch_end(), FERRULE_INVALID_ARGUMENT);
      ferrule_communicator_destroy(comm);
    });
  }
}

}  // namespace
}  // namespace ferrule::test
