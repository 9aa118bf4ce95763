// Faults and counts that only the mock can give.
#include "tests/cuda/device.h"
#include "tests/cuda/mock/controls.h"

namespace ferrule::test {
namespace {

/// 24 slices.
constexpr std::size_t words = 3 << 20;

TEST(Staging, CopiesEachSliceOnceFromPinnedSlotsThenRestsAndFreesAll) {
  Cluster cluster;
  for (int index = 0; index < 2; ++index) {
    cluster.spawn([&] {
      const CudaMockControls& driver = *cuda_mock_controls();
      {
        Communicator comm = Communicator::join(cluster.options_for(index, 2)).value();
        expect_device_sum(comm, words);
        EXPECT_EQ(driver.pageable_copies, 0);
        EXPECT_EQ(driver.copies_started, 2 * 24);
        const long queries = driver.event_queries;
        for (int call = 0; call < 200; ++call) expect_working(comm);
        EXPECT_EQ(driver.event_queries, queries);
      }
      EXPECT_EQ(driver.live_handles, 0);
    });
  }
}

TEST(Staging, PinnedSlotsStayMappedWhileAnIdlePeerFreesItsUndoCopy) {
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_device_sum(comm, words);
    const std::uint64_t slots = comm.statistics().staging_bytes;
    eventually([&] { return comm.statistics().undo_bytes == 0; });
    EXPECT_EQ(comm.statistics().staging_bytes, slots);
    expect_device_sum(comm, words);
  });
}

TEST(Staging, StalledCopiesKeepTheBufferButNotTheReactor) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    auto buffer = to_device(ramp(words, comm.rank() + 1));
    cuda_mock_controls()->hold_copies = comm.rank() == 1;
    // The short deadline begins only once four waves of two slices are on their way.
    if (comm.rank() == 0) cluster.await_flag(0);
    Pending pending =
        comm.all_reduce(borrow_mut(buffer), Op::sum, {.timeout = comm.rank() == 0 ? 100ms : 60s});
    if (comm.rank() == 1) {
      eventually([] { return cuda_mock_controls()->copies_started == 8; });
      cluster.flags[0] = 1;
      expect_working(comm);
      EXPECT_FALSE(pending.ready());
      cuda_mock_controls()->hold_copies = false;
    }
    EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::timeout));
    if (comm.rank() == 0) expect_working(comm);
    EXPECT_TRUE(to_host(buffer) == ramp(words, comm.rank() + 1));
    expect_device_sum(comm, words);
  });
}

void fail_rank_2(std::string_view cause, bool restores,
                 const std::function<void(CudaMockControls&)>& fault) {
  Cluster cluster;
  cluster.options.algorithm = Algorithm::ring;
  cluster.spawn_group(3, [&](Communicator& comm) {
    if (comm.rank() < 2) return expect_to_outlive_rank_2(comm, words);
    auto buffer = to_device(ramp(words, 3));
    fault(*cuda_mock_controls());
    EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(buffer), Op::sum, retry).wait(),
                      ErrorCode::outcome_unknown, {"CUDA cannot", cause, "has left the group"}));
    EXPECT_TRUE(!restores || to_host(buffer) == ramp(words, 3));
  });
}

TEST(Staging, AnErrorInTheFirstALaterOrTheLastCopyFailsOnePeer) {
  for (const long copies : {0, 25, 47}) {
    for (const bool fatal : {false, true}) {
      fail_rank_2(fatal ? "launch failure" : "invalid argument", !fatal,
                  [&](CudaMockControls& driver) {
                    driver.failure_is_fatal = fatal;
                    driver.copies_until_failure = copies;
                  });
    }
  }
}

TEST(Staging, AStateThatCannotBeWrittenIsNotValid) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    auto weights = to_device(ramp(4 << 18, comm.rank() + 1));
    auto state = SharedState::create({{"weights", borrow_mut(weights)}}, 1 - comm.rank()).value();
    if (comm.rank() == 0) {
      // Among founders, the survivor succeeds alone.
      EXPECT_EQ(comm.sync(state).value().members->size(), 1U);
      return;
    }
    // Four chunks are hashed, and then written.
    cuda_mock_controls()->copies_until_failure = 7;
    EXPECT_TRUE(fails(comm.sync(state), ErrorCode::outcome_unknown, {"CUDA cannot copy"}));
    EXPECT_FALSE(state.valid());
  });
}

}  // namespace
}  // namespace ferrule::test
