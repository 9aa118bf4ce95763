// Peers that die, freeze, abort or lose a link.
#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>

#include "master/status/status.h"
#include "master/status/views.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

constexpr Spec large{.count = 8'000'000};

struct Medium {
  const char* name;
  Engine engine;
  Transport transport;
};

/// Holds rank 2 up once a part of the data has moved, so that whatever the test does next happens
/// in the middle of the operation, with inputs overwritten.
struct Midway : testing::TestWithParam<Medium> {
  enum { stalled, ended, joined, started, asked, shared_mib };

  Midway() {
    cluster.options.engine = GetParam().engine;
    cluster.options.transport = GetParam().transport;
    cluster.options.algorithm = Algorithm::ring;
  }

  std::vector<pid_t> run_until_stalled(const std::function<void(Communicator&)>& body) {
    if (GetParam().transport != Transport::tcp) return run_in_turns(body);
    middlebox.emplace(cluster, 2,
                      Middlebox::Script{Middlebox::Fault::stall, 16 << 20, true, stalled});
    auto peers = cluster.spawn_group(3, body);
    cluster.await_flag(stalled);
    return peers;
  }

  /// No middlebox can sit in shared memory, so ranks 1 and 2 take turns at being frozen. A wave
  /// needs both, so a turn can end only the four waves or fewer that are in flight. Rank 0 sends 2
  /// MiB in each of 20 waves. When it has sent 16 MiB through shared memory, some waves have
  /// therefore put their results in place of the input, and others cannot have begun.
  std::vector<pid_t> run_in_turns(const std::function<void(Communicator&)>& body) {
    auto peers = cluster.spawn_group(3, [&](Communicator& comm) {
      std::jthread meter;
      if (comm.rank() == 0) meter = std::jthread([&] { report_shared_bytes(comm); });
      ++cluster.flags[joined];
      cluster.await_flag(started);
      body(comm);
    });
    cluster.await_flag(joined, 3);
    Cluster::freeze(peers[2]);
    cluster.flags[started] = 1;
    eventually([&] {
      for (const int rank : {1, 2}) {
        Cluster::freeze(peers[rank]);
        ::kill(peers[3 - rank], SIGCONT);
        cluster.flags[asked] = 1;
        eventually([&] { return cluster.flags[asked] == 0; });
      }
      return cluster.flags[shared_mib] >= 16;
    });
    EXPECT_LT(cluster.flags[shared_mib], 40);
    cluster.flags[stalled] = 1;
    return peers;
  }

  void report_shared_bytes(const Communicator& comm) {
    eventually([&] {
      if (cluster.flags[asked] == 1) {
        cluster.flags[shared_mib] = static_cast<int>(comm.statistics().shared_memory_bytes >> 20);
        cluster.flags[asked] = 0;
      }
      return cluster.flags[stalled] == 1;
    });
  }

  Cluster cluster;
  std::optional<Middlebox> middlebox;
};

TEST_P(Midway, AKilledPeerFailsTheCallAndInputsAreRestored) {
  cluster.options.zero_copy = ZeroCopy::always;
  const auto peers = run_until_stalled([](Communicator& comm) {
    Trial trial(large, comm);
    EXPECT_TRUE(fails(trial.submit(comm, {.timeout = 1h}).wait(), ErrorCode::peer_lost,
                      {"all_reduce #1 in group 0", "rank 2 (peer-2) was lost"}));
    EXPECT_TRUE(trial.has_input());
    EXPECT_EQ(comm.size(), 2);
    expect_working(comm);
  });
  cluster.kill(peers[2]);
}

TEST_P(Midway, RetryRunsAmongTheSurvivorsAndAveragesOverThem) {
  cluster.options.reactors = 2;
  const auto peers = run_until_stalled([](Communicator& comm) {
    std::vector<float> data(large.count, static_cast<float>(comm.rank() + 1));
    const Report report = comm.all_reduce(borrow_mut(data), Op::avg, retry).wait().value();
    EXPECT_EQ(std::count(data.begin(), data.end(), 1.5F), std::ssize(data));
    ASSERT_EQ(report.peers(), 2U);
    EXPECT_EQ((*report.contributors)[1].name, "peer-1");
    EXPECT_EQ(report.attempts, 2U);
  });
  cluster.kill(peers[2]);
}

TEST_P(Midway, ResumeKeepsWhatWasFinishedAndAveragesEachRangeOverItsContributors) {
  cluster.options.reactors = 2;
  const auto peers = run_until_stalled([](Communicator& comm) {
    std::vector<float> data(large.count, static_cast<float>(comm.rank() + 1));
    const Report report =
        comm.all_reduce(borrow_mut(data), Op::avg, {OnPeerLoss::resume}).wait().value();
    std::array<std::size_t, 2> covered{};  // By two contributors, and by three.
    for (const auto& [offset, count, contributors] : report.ranges) {
      ASSERT_EQ(offset, covered[0] + covered[1]);
      const float average = contributors->size() == 3 ? 2 : 1.5F;
      EXPECT_EQ(std::count(&data[offset], &data[offset] + count, average), std::ptrdiff_t(count));
      covered.at(contributors->size() - 2) += count;
    }
    EXPECT_EQ(covered[0] + covered[1], data.size());
    EXPECT_GT(std::min(covered[0], covered[1]), data.size() / 16);
    EXPECT_LT(report.bytes_sent, sizeof(float) * data.size());
    EXPECT_EQ(report.peers(), 2U);
    EXPECT_EQ(comm.statistics().undo_bytes, 0U);
    std::vector<float> theirs = data;
    comm.broadcast(borrow_mut(theirs), 0).wait().value();
    EXPECT_TRUE(theirs == data);
  });
  cluster.kill(peers[2]);
}

TEST_P(Midway, WhatCommitsIsAPrefixAndLateCallsFailAlike) {
  const auto peers = run_until_stalled([&](Communicator& comm) {
    std::deque<Trial> trials;
    std::vector<Pending> pending;
    for (const std::size_t count : {10, 100'000, 8'000'000, 10, 100'000}) {
      // Rank 1 makes its last calls only when the epoch that it believes in is over.
      if (comm.rank() == 1 && pending.size() == 3) cluster.await_flag(ended);
      pending.push_back(trials.emplace_back(Spec{.count = count}, comm).submit(comm));
      if (pending.size() == 2) eventually([&] { return pending.back().ready(); });
    }
    for (std::size_t index = 0; index < trials.size(); ++index) {
      const auto outcome = std::move(pending[index]).wait();
      EXPECT_TRUE(index < 2 ? succeeds(outcome) : fails(outcome, ErrorCode::peer_lost));
      EXPECT_TRUE(index < 2 ? trials[index].has_result() : trials[index].has_input());
    }
    cluster.flags[ended] = 1;
    expect_working(comm);
  });
  cluster.kill(peers[2]);
}

TEST_P(Midway, AbortFromAnotherThreadEndsEverythingWithPeersFrozen) {
  const auto peers = run_until_stalled([&](Communicator& comm) {
    const std::jthread aborter([&] {
      cluster.await_flag(ended);
      comm.abort();
    });
    Trial first(large, comm);
    Trial second({.count = 5}, comm);
    int word = 0;
    Pending pending[] = {first.submit(comm), second.submit(comm),
                         comm.receive({borrow_mut(&word, 1)})};
    for (Pending& call : pending) {
      EXPECT_TRUE(fails(std::move(call).wait(), ErrorCode::outcome_unknown, {"aborted"}));
    }
    EXPECT_TRUE(first.has_input());
    EXPECT_TRUE(second.has_input());
    EXPECT_TRUE(fails(comm.barrier().wait(), ErrorCode::outcome_unknown));
  });
  for (const pid_t other : {peers[1], peers[2], cluster.master()}) Cluster::freeze(other);
  cluster.flags[ended] = 1;
  cluster.await(peers[0]);
  cluster.kill(peers[1]);
  cluster.kill(peers[2]);
}

INSTANTIATE_TEST_SUITE_P(, Midway,
                         testing::Values(Medium{"io_uring", Engine::io_uring, Transport::tcp},
                                         Medium{"epoll", Engine::epoll, Transport::tcp},
                                         Medium{"shared_memory", Engine::automatic,
                                                Transport::automatic}),
                         [](const auto& entry) { return entry.param.name; });

TEST(Resume, AfterALinkResetGivesTheBitsOfAnUndisturbedCall) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::reset, 16 << 20});
  cluster.spawn_group(3, [](Communicator& comm) {
    std::vector<float> data(large.count);
    for (std::size_t index = 0; index < data.size(); ++index) {
      data[index] = 1 / static_cast<float>(index % 1000 + 1 + 7 * comm.rank());
    }
    std::vector<float> plain = data;
    const Report report =
        comm.all_reduce(borrow_mut(data), Op::avg, {OnPeerLoss::resume}).wait().value();
    EXPECT_EQ(report.attempts, 2U);
    EXPECT_EQ(report.ranges.size(), 1U);
    EXPECT_LT(report.bytes_sent,
              comm.all_reduce(borrow_mut(plain), Op::avg).wait().value().bytes_sent);
    EXPECT_TRUE(data == plain);
  });
}

TEST(Resume, IsOnlyForAllReduceAndMustBeAskedForByAll) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<int> data(100'000);
    const CallOptions resume{.on_peer_loss = OnPeerLoss::resume, .restore = false};
    EXPECT_TRUE(fails(comm.broadcast(borrow_mut(data), 0, resume).wait(),
                      ErrorCode::invalid_argument, {"only all_reduce can resume"}));
    EXPECT_TRUE(
        fails(comm.all_reduce(borrow_mut(data), Op::sum, comm.rank() ? resume : retry).wait(),
              ErrorCode::mismatch, {"resume", "retry"}));
    for (const std::size_t count : {0, 1, 100'000}) {
      const auto report = comm.all_reduce(borrow_mut(data.data(), count), Op::sum, resume).wait();
      ASSERT_EQ(report.value().ranges.size(), count > 0 ? 1U : 0U);
      EXPECT_TRUE(count == 0 || report->ranges[0].count == count);
    }
  });
}

TEST(Frozen, APeerIsEvictedToldWhyAndJoinsAgainOnTheSamePort) {
  enum { founded, frozen, evicted };
  Cluster cluster;
  const Descriptor port = reserve_port("127.0.0.1");
  cluster.adjust = [&](int index, JoinOptions& options) {
    if (index != 1) return;
    options.peer_timeout = 2s;
    options.port = local_address(port).port();
  };
  const auto peers = cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[founded];
    cluster.await_flag(frozen);
    Trial trial({.count = 20'000}, comm);
    const auto outcome = trial.submit(comm, {.timeout = 1h}).wait();
    EXPECT_TRUE(trial.has_input());
    if (cluster.flags[evicted]++ == 0) {
      EXPECT_TRUE(fails(outcome, ErrorCode::peer_lost, {"peer-1", "silent for 2 s"}));
      grow_to(comm, 2);
    } else {
      EXPECT_TRUE(fails(outcome, ErrorCode::outcome_unknown, {"silent for 2 s"}));
      comm = Communicator::join(cluster.options_for(1)).value();
    }
    expect_working(comm);
  });
  cluster.await_flag(founded, 2);
  Cluster::freeze(peers[1]);
  cluster.flags[frozen] = 1;
  cluster.await_flag(evicted);
  ::kill(peers[1], SIGCONT);
}

TEST(Frozen, APeerThatOnlyComputesStaysAMember) {
  Cluster cluster;
  cluster.options.peer_timeout = sanitized ? 1000ms : 500ms;
  cluster.spawn_group(2, [&](Communicator& comm) {
    expect_working(comm);
    // The ten heartbeat deadlines that it spends away from the library.
    if (comm.rank() == 1) std::this_thread::sleep_for(10 * cluster.options.peer_timeout);
    EXPECT_EQ(comm.barrier().wait().value().epoch, 1U);
  });
}

TEST(BadLinks, AResetOrAStallIsRetriedUnseen) {
  for (const Middlebox::Fault fault : {Middlebox::Fault::reset, Middlebox::Fault::stall}) {
    Cluster cluster;
    cluster.options.peer_timeout = 2s;
    const Middlebox middlebox(cluster, 2, {fault, 8 << 20});
    cluster.spawn_group(3, [](Communicator& comm) {
      Trial trial(large, comm);
      const Report report = trial.submit(comm).wait().value();
      EXPECT_EQ(std::pair(report.attempts, report.peers()), std::pair(2U, std::size_t{3}));
      EXPECT_TRUE(trial.has_result());
    });
  }
}

TEST(BadLinks, ASlowOneIsNotTakenForDead) {
  for (const Engine engine : {Engine::io_uring, Engine::epoll}) {
    Cluster cluster;
    cluster.options.engine = engine;
    cluster.options.peer_timeout = 1s;
    // One slice takes two of those.
    const Middlebox middlebox(cluster, 1, {.bytes_per_second = 250'000});
    cluster.spawn_group(2, [](Communicator& comm) {
      Trial trial({.collective = Collective::broadcast, .count = 128 << 10}, comm);
      EXPECT_EQ(trial.submit(comm).wait().value().attempts, 1U);
      EXPECT_TRUE(trial.has_result());
    });
  }
}

TEST(BadLinks, WithoutRestoreAResetFailsTheCallEverywhere) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::reset, 8 << 20});
  cluster.spawn_group(2, [](Communicator& comm) {
    Trial trial(large, comm);
    EXPECT_TRUE(
        fails(trial.submit(comm, {.on_peer_loss = OnPeerLoss::retry, .restore = false}).wait(),
              ErrorCode::invalid_argument, {"cannot be retried"}));
    EXPECT_TRUE(trial.has_input());
    EXPECT_TRUE(
        fails(trial.submit(comm, {.restore = false}).wait(), ErrorCode::interrupted, {"restore"}));
    expect_working(comm);
  });
}

TEST(BadLinks, AnInPlaceBroadcastIsRetriedWithoutRestore) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::reset, 8 << 20});
  cluster.spawn_group(2, [](Communicator& comm) {
    Trial trial({.collective = Collective::broadcast, .count = large.count}, comm);
    const CallOptions options{.on_peer_loss = OnPeerLoss::retry, .restore = false};
    EXPECT_EQ(trial.submit(comm, options).wait().value().attempts, 2U);
    EXPECT_TRUE(trial.has_result());
  });
}

TEST(BadLinks, APeerWhoseLinksAllFailIsEvicted) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::reset, 8 << 20, true});
  cluster.spawn_group(3, [](Communicator& comm) {
    const int rank = comm.rank();
    Trial trial(large, comm);
    const auto outcome = trial.submit(comm, retry).wait();
    EXPECT_TRUE(rank == 2 ? fails(outcome, ErrorCode::outcome_unknown, {"evicted", "cannot reach"})
                          : succeeds(outcome));
    EXPECT_TRUE(rank == 2 ? trial.has_input() : trial.has_result(2));
  });
}

TEST(Abort, EndsAJoinAndASplitThatWait) {
  Cluster cluster;
  cluster.options.connect_timeout = cluster.options.join_timeout = 1h;
  cluster.spawn_group(1, [&](Communicator& comm) {
    std::stop_source stop;
    JoinOptions newcomer = cluster.options_for(1);
    newcomer.stop = stop.get_token();
    std::jthread joiner([&] {
      EXPECT_TRUE(fails(Communicator::join(newcomer), ErrorCode::outcome_unknown, {"aborted"}));
    });
    eventually([&] { return comm.count_waiting().wait().value().waiting == 1; });
    stop.request_stop();
    joiner.join();

    cluster.flags[0] = 1;
    cluster.await_flag(1);
    const auto reactors = [] {
      int count = 0;
      for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        std::ifstream(task.path() / "comm") >> name;
        count += name == "ferrule";
      }
      return count;
    };
    eventually([&] { return reactors() == 1; });
    const std::jthread aborter([&] {
      eventually([&] { return reactors() == 2; });
      comm.abort();
    });
    EXPECT_TRUE(fails(comm.split(0, 0), ErrorCode::outcome_unknown, {"split", "aborted"}));
  });
  cluster.await_flag(0);
  cluster.kill_master();
  cluster.flags[1] = 1;
}

TEST(Timeouts, ARankThatNeverCallsIsNamedWithItsLastCall) {
  Cluster cluster;
  cluster.spawn_group(3, [&](Communicator& comm) {
    comm.barrier().wait().value();
    if (comm.rank() == 1) {
      cluster.await_flag(0, 2);
      EXPECT_TRUE(fails(comm.barrier().wait(), ErrorCode::outcome_unknown, {"never made call #2"}));
      return;
    }
    ++cluster.flags[1];
    cluster.await_flag(1, 2);
    Trial trial({.count = 100'000}, comm);
    EXPECT_TRUE(fails(trial.submit(comm, {.timeout = 1s}).wait(), ErrorCode::timeout,
                      {"rank 1 (peer-1) never made it", "barrier #1"}));
    EXPECT_TRUE(trial.has_input());
    const std::string table = status_table(fetch_status(cluster.options.master).value());
    EXPECT_NE(table.find("its last call was barrier #1"), std::string::npos) << table;
    expect_working(comm);
    ++cluster.flags[0];
  });
}

}  // namespace
}  // namespace ferrule::test
