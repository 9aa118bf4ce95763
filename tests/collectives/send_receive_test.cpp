#include <numeric>

#include "collectives/api/internals.h"
#include "tests/support/middlebox.h"

namespace ferrule::test {
namespace {

std::vector<int> message(std::size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST(SendReceive, MatchesByTagAndInOrderWithinOne) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.spawn_group(2, [](Communicator& comm) {
      for (const std::size_t count : {0, 1, 5000, 3'000'000}) {
        if (comm.rank() == 1) {
          const auto a = message(count, 1), b = message(count, 2), c = message(count, 3);
          const Send sends[] = {{borrow(a), 0, 7}, {borrow(b), 0, 7}, {borrow(c), 0, 9}};
          for (const auto& outcome : comm.exchange(sends, {}))
            EXPECT_EQ(outcome.value().bytes_sent, 4 * count);
          continue;
        }
        for (const auto& [tag, first] : {std::pair(9U, 3), std::pair(7U, 1), std::pair(7U, 2)}) {
          std::vector<int> got(count);
          EXPECT_EQ(comm.receive({borrow_mut(got), 1, tag}).wait().value().source, 1);
          EXPECT_TRUE(got == message(count, first));
        }
      }
    });
  }
}

TEST(SendReceive, FromAnyRankSaysWhichEvenOverALinkThatNobodyOpened) {
  Cluster cluster;
  cluster.spawn_group(8, [](Communicator& comm) {
    int rank = comm.rank();
    if (rank != 0) return void(comm.send({borrow(&rank, 1), 0}).wait().value());
    // The senders leave one by one, and each leaving ends an epoch.
    unsigned seen = 0;
    for (int sender = 1; sender < 8; ++sender) {
      const int source = comm.receive({borrow_mut(&rank, 1)}).wait().value().source;
      EXPECT_EQ(source, rank);
      seen |= 1U << source;
    }
    EXPECT_EQ(seen, 0xFEU);
  });
}

TEST(SendReceive, ABatchWithEverybodyAndOneselfCannotDeadlock) {
  Cluster cluster;
  cluster.spawn_group(4, [](Communicator& comm) {
    const auto own = message(2'000'000, comm.rank());
    std::vector<std::vector<int>> got(4, std::vector<int>(own.size()));
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (int other = 0; other < 4; ++other) {
      sends.push_back({borrow(own), other});
      receives.push_back({borrow_mut(got[other]), other});
    }
    // A collective that only some have called holds no message up.
    std::optional<Pending> early;
    if (comm.rank() < 2) early = comm.barrier();
    for (const auto& outcome : comm.exchange(sends, receives)) EXPECT_TRUE(succeeds(outcome));
    for (int other = 0; other < 4; ++other) EXPECT_TRUE(got[other] == message(own.size(), other));
    EXPECT_TRUE(succeeds((early ? std::move(*early) : comm.barrier()).wait()));
  });
}

TEST(SendReceive, TensOfThousandsOfReceivesCanWaitAtOnce) {
  constexpr int batch = 1000;
  constexpr int count = (sanitized ? 4 : 40) * batch;
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<int> words = message(count, comm.rank() == 0 ? count : 0);
    std::vector<Pending> receives;
    for (int tag = 0; comm.rank() == 0 && tag < count; ++tag) {
      receives.push_back(comm.receive(
          {borrow_mut(&words[tag], 1), tag % 2 == 0 ? 1 : any_rank, std::uint32_t(tag)}));
    }
    comm.barrier().wait().value();
    // The receive that each message is for is the last of those that wait.
    std::vector<Send> sends;
    for (int tag = count - 1; comm.rank() == 1 && tag >= 0; --tag) {
      sends.push_back({borrow(&words[tag], 1), 0, std::uint32_t(tag)});
      if (tag % batch != 0) continue;
      for (const auto& outcome : comm.exchange(sends, {})) ASSERT_TRUE(succeeds(outcome));
      sends.clear();
    }
    for (Pending& receive : receives) ASSERT_TRUE(succeeds(std::move(receive).wait()));
    EXPECT_TRUE(words == message(count, 0));
  });
}

TEST(SendReceive, BadInputFailsThatMessageAlone) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    int words[2] = {5, 5};
    const int other = 1 - comm.rank();
    EXPECT_TRUE(
        fails(comm.send({borrow(words), 2}).wait(), ErrorCode::invalid_argument, {"rank 2"}));
    EXPECT_TRUE(fails(comm.receive({borrow_mut(words), -2}).wait(), ErrorCode::invalid_argument,
                      {"rank -2"}));
    EXPECT_TRUE(
        fails((other == 1 ? comm.send({borrow(words), 1}) : comm.receive({borrow_mut(words, 1), 0}))
                  .wait(),
              ErrorCode::mismatch, {"sender passed 2 x int32", "receiver 1 x int32"}));
    EXPECT_TRUE(fails(comm.receive({borrow_mut(words), other, 1}, {.timeout = 50ms}).wait(),
                      ErrorCode::timeout, {"tag 1"}));
    EXPECT_TRUE(fails(comm.send({borrow(words), other, 2}, {.timeout = 50ms}).wait(),
                      ErrorCode::timeout, {"tag 2"}));
    ++cluster.flags[0];
    cluster.await_flag(0, 2);
    // The send that timed out was withdrawn, and this one takes its place.
    const int next[2] = {6, 6};
    Pending sent = comm.send({borrow(next), other, 2});
    EXPECT_EQ(comm.receive({borrow_mut(words), other, 2}).wait().value().epoch, 1U);
    EXPECT_EQ(words[1], 6);
    EXPECT_TRUE(succeeds(std::move(sent).wait()));
    comm.barrier().wait().value();
  });
}

TEST(SendReceive, ArrivesExactlyOnceAcrossAReset) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::reset, 10 << 20});
  cluster.spawn_group(2, [](Communicator& comm) {
    std::uint32_t attempts = 0;
    for (int index = 0; index < 3; ++index) {
      auto data = message(2'000'000, comm.rank() == 0 ? index : -1);
      attempts +=
          (comm.rank() == 0 ? comm.send({borrow(data), 1}) : comm.receive({borrow_mut(data), 0}))
              .wait()
              .value()
              .attempts;
      EXPECT_TRUE(data == message(data.size(), index));
    }
    EXPECT_EQ(attempts, 4U);
  });
}

TEST(SendReceive, FailsWhenTheOtherEndDiesMidway) {
  for (const int victim : {0, 1}) {
    Cluster cluster;
    const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 1 << 20, true});
    const auto group = cluster.spawn_group(2, [&](Communicator& comm) {
      auto data = message(4'000'000, 0);
      for (int again = 0; again < 2; ++again) {
        Pending pending =
            comm.rank() == 0 ? comm.send({borrow(data), 1}) : comm.receive({borrow_mut(data), 0});
        EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::peer_lost,
                          {"peer-" + std::to_string(victim)}));
      }
    });
    cluster.await_flag(0);
    cluster.kill(group[victim]);
    cluster.await(group[1 - victim]);
  }
}

TEST(SendReceive, OneThatIsExpiredTimesOutAndLeavesTheOthersAlone) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    int words[3] = {0, 0, 7};
    Pending expired = comm.receive({borrow_mut(&words[0], 1), 0});
    Pending kept = comm.receive({borrow_mut(&words[1], 1), 0});
    Pending unwanted = comm.send({borrow(&words[2], 1), 0, 1});
    detail::Internals::expire(expired);
    detail::Internals::expire(unwanted);
    EXPECT_TRUE(fails(std::move(expired).wait(), ErrorCode::timeout, {"no matching send"}));
    EXPECT_TRUE(fails(std::move(unwanted).wait(), ErrorCode::timeout, {"no matching receive"}));
    EXPECT_TRUE(succeeds(comm.send({borrow(&words[2], 1), 0}).wait()));
    detail::Internals::expire(kept);
    EXPECT_TRUE(succeeds(std::move(kept).wait()));
    EXPECT_EQ(words[1], 7);
    EXPECT_FALSE(detail::Internals::lacked_verdict(comm));
  });
}

TEST(SendReceive, OneThatTimesOutWhileMovingLetsGoOfItsMemory) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 1 << 20});
  cluster.spawn_group(2, [](Communicator& comm) {
    auto data = message(4'000'000, 0);
    const CallOptions soon{.timeout = comm.rank() == 0 ? 1s : 3s};
    Pending pending = comm.rank() == 0 ? comm.send({borrow(data), 1}, soon)
                                       : comm.receive({borrow_mut(data), 0}, soon);
    EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::timeout));
    expect_working(comm);
  });
}

TEST(SendReceive, ItsTimeoutHoldsWithoutAMaster) {
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.options.master_timeout = 1h;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 1 << 20, true});
  cluster.spawn_group(2, [&](Communicator& comm) {
    auto data = message(4'000'000, 0);
    ++cluster.flags[1];
    cluster.await_flag(2);
    Pending pending = comm.rank() == 0 ? comm.send({borrow(data), 1}, {.timeout = 2s})
                                       : comm.receive({borrow_mut(data), 0}, {.timeout = 2s});
    EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::outcome_unknown, {"no verdict"}));
    EXPECT_TRUE(detail::Internals::lacked_verdict(comm));
  });
  cluster.await_flag(1, 2);
  cluster.kill_master();
  cluster.flags[2] = 1;
}

}  // namespace
}  // namespace ferrule::test
