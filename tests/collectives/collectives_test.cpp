// Every collective over sockets and over shared memory, with and without a death.
#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>

#include <csignal>
#include <fstream>

#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

struct Links : testing::TestWithParam<Transport> {
  Links() { cluster.options.transport = GetParam(); }

  Cluster cluster;
};

TEST_P(Links, CarryEveryCollectiveWithEveryAlgorithm) {
  for (int algorithm = 0; algorithm <= static_cast<int>(Algorithm::direct); ++algorithm) {
    cluster.options.algorithm = static_cast<Algorithm>(algorithm);
    cluster.options.engine = algorithm % 2 == 0 ? Engine::io_uring : Engine::epoll;
    const int peers = algorithm == 0 ? 4 : 3 + algorithm % 2 * 2;
    const auto group = cluster.spawn_group(peers, [&](Communicator& comm) {
      std::uint32_t seed = 0;
      for (const Collective collective : all_collectives) {
        for (const std::size_t count :
             {0, 1, 777, 20'000, sanitized && algorithm > 0 ? 1001 : 300'001}) {
          ++seed;
          Trial trial({collective, count, (seed + algorithm) % 2 == 0, seed % 3 == 0,
                       static_cast<int>(seed) % peers, seed},
                      comm);
          ASSERT_TRUE(succeeds(trial.submit(comm).wait()));
          ASSERT_TRUE(trial.has_result());
        }
      }
      EXPECT_EQ(comm.statistics().shared_memory_bytes > 0, GetParam() == Transport::automatic);
    });
    for (const pid_t peer : group) cluster.await(peer);
  }
}

/// Makes the call again and again, and dies once one of them is under way.
[[noreturn]] void die_during(const Spec& spec, Communicator& comm, const CallOptions& options) {
  for (int attempt = 0;; ++attempt) {
    Trial trial(spec, comm);
    const std::uint64_t before = comm.statistics().bytes_sent[0];
    if (spec.collective == Collective::barrier || attempt == 5) ::raise(SIGKILL);
    const Pending pending = trial.submit(comm, options);
    // The last rank of a chain sends nothing, and dies as soon as it has started.
    while (!pending.ready() && attempt < 2 && comm.statistics().bytes_sent[0] == before)
      ::sched_yield();
    if (!pending.ready()) ::raise(SIGKILL);
  }
}

TEST_P(Links, SurviveADeathInTheMiddleOfEveryCollective) {
  constexpr int victim = 1;
  for (const Collective collective : all_collectives) {
    const Request kind{collective};
    const Spec spec{.collective = collective, .count = sanitized ? 300'000 : 1'500'000, .root = 2};
    const auto group = cluster.spawn_group(4, [&](Communicator& comm) {
      if (comm.rank() == victim) die_during(spec, comm, retry);
      int commits = 0;
      for (bool whole = true; whole; ++commits) {
        Trial trial(spec, comm);
        const auto outcome = trial.submit(comm, retry).wait();
        whole = outcome && outcome->peers() == 4;
        if (!whole && kind.has_parts()) {
          EXPECT_TRUE(fails(outcome, ErrorCode::peer_lost, {"a part for each rank", "peer-1"}));
          EXPECT_TRUE(trial.has_input());
        } else {
          EXPECT_TRUE(succeeds(outcome));
          EXPECT_TRUE(trial.has_result(whole ? -1 : victim));
        }
      }
      int extremes[] = {commits, -commits};
      comm.all_reduce(borrow_mut(extremes), Op::max).wait().value();
      EXPECT_EQ(extremes[0], -extremes[1]) << "the survivors saw different outcomes";
    });
    for (const pid_t peer : group)
      peer == group[victim] ? cluster.await_death(peer) : cluster.await(peer);
  }
}

TEST_P(Links, FailABroadcastWhoseRootDiedAndRestoreTheBuffer) {
  const Spec spec{.collective = Collective::broadcast, .count = 8'000'000};
  const auto group = cluster.spawn_group(3, [&](Communicator& comm) {
    if (comm.rank() == 0) die_during(spec, comm, retry);
    for (bool whole = true; whole;) {
      Trial trial(spec, comm);
      const auto outcome = trial.submit(comm, retry).wait();
      whole = outcome.has_value();
      EXPECT_TRUE(whole ? trial.has_result() : trial.has_input());
      EXPECT_TRUE(whole ||
                  fails(outcome, ErrorCode::peer_lost, {"its root, rank 0 (peer-0), is gone"}));
    }
  });
  cluster.await_death(group[0]);
}

TEST_P(Links, SplitByColorAndKey) {
  cluster.spawn_group(5, [](Communicator& comm) {
    const int color = comm.rank() % 2 - 1;
    Communicator half = comm.split(color, -(comm.rank() / 3)).value();
    std::vector<int> parents(half.size());
    const int own = comm.rank();
    half.all_gather(borrow(&own, 1), borrow_mut(parents)).wait().value();
    EXPECT_EQ(parents, color == 0 ? (std::vector{3, 1}) : (std::vector{4, 0, 2}));
    Communicator alone = half.split(half.rank(), 0).value();
    EXPECT_EQ(alone.size(), 1);
    EXPECT_EQ(comm.census().peers_in_run, 5U);
    half.close();
    expect_working(comm);
  });
}

INSTANTIATE_TEST_SUITE_P(, Links, testing::Values(Transport::tcp, Transport::automatic),
                         [](const auto& entry) {
                           return entry.param == Transport::tcp ? "tcp" : "shared_memory";
                         });

std::size_t count_lines_with(const char* path, std::string_view word) {
  std::ifstream file(path);
  std::size_t count = 0;
  for (std::string line; std::getline(file, line);) count += line.find(word) != std::string::npos;
  return count;
}

TEST(SharedMemory, WorksForAPlainUserAndLeavesNothingOfAKilledPeer) {
  Cluster cluster;
  cluster.options.transport = Transport::automatic;
  cluster.adjust = [](int, JoinOptions&) { become_nobody(); };
  const auto group = cluster.spawn_group(2, [](Communicator& comm) {
    const std::string victims_socket = fmt::format("ferrule-{:016x}", comm.members()->back().id);
    Trial trial({.count = 2'000'000}, comm);
    trial.submit(comm).wait().value();
    EXPECT_TRUE(trial.has_result());
    EXPECT_EQ(comm.statistics().shared_memory_bytes, 8'000'000U);
    // An anonymous file, which lives only as long as it is mapped.
    EXPECT_EQ(count_lines_with("/proc/self/maps", "/memfd:ferrule (deleted)"), 1U);
    EXPECT_GT(count_lines_with("/proc/net/unix", victims_socket), 0U);
    comm.barrier().wait().value();
    if (comm.rank() == 1) {
      comm.receive({}).wait().value();
      ::raise(SIGKILL);
    }
    (void)comm.send({{}, 1}).wait();
    EXPECT_EQ(comm.barrier(retry).wait().value().peers(), 1U);
    EXPECT_EQ(count_lines_with("/proc/self/maps", "/memfd:ferrule"), 0U);
    eventually([&] { return count_lines_with("/proc/net/unix", victims_socket) == 0; });
  });
  cluster.await_death(group[1]);
}

void run(const std::string& command) { ASSERT_EQ(std::system(command.c_str()), 0) << command; }

// Two network namespaces stand for two containers or hosts, and the ranks alternate between them.
TEST(SharedMemory, MixesWithTcpInOneRingThatCrossesEachHostOnce) {
  if (::getuid() != 0) GTEST_SKIP() << "network namespaces need root";
  const Descriptor home(::open("/proc/thread-self/ns/net", O_RDONLY));
  Descriptor hosts[2];
  for (Descriptor& host : hosts) {
    ASSERT_EQ(::unshare(CLONE_NEWNET), 0);
    host = Descriptor(::open("/proc/thread-self/ns/net", O_RDONLY));
  }
  run(fmt::format("ip link add wire type veth peer name wire netns /proc/self/fd/{}",
                  hosts[0].get()));
  for (const int host : {1, 0}) {
    ::setns(hosts[host].get(), CLONE_NEWNET);
    run(fmt::format(
        "ip link set lo up && ip addr add 192.0.2.{}/24 dev wire && ip link set wire up",
        host + 1));
  }
  {
    Cluster cluster("192.0.2.1", {.insecure = true});
    cluster.options.transport = Transport::automatic;
    cluster.options.algorithm = Algorithm::ring;
    cluster.adjust = [&](int index, JoinOptions&) {
      ::setns(hosts[index % 2].get(), CLONE_NEWNET);
    };
    cluster.spawn_group(4, [](Communicator& comm) {
      Trial trial({.count = 4'000'000}, comm);
      const Report report = trial.submit(comm).wait().value();
      EXPECT_TRUE(trial.has_result());
      // The ring is 0, 2, 1, 3.
      EXPECT_EQ(comm.statistics().shared_memory_bytes, comm.rank() < 2 ? report.bytes_sent : 0);
    });
  }
  ::setns(home.get(), CLONE_NEWNET);
}

TEST(Broadcast, OnlyReadsTheRootsBufferAlsoWhenItIsSmall) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    static const std::array<int, 2> read_only{7, 8};
    std::array<int, 2> copy{};
    int* data = comm.rank() == 1 ? const_cast<int*>(read_only.data()) : copy.data();
    EXPECT_TRUE(succeeds(comm.broadcast(borrow_mut(data, 2), 1).wait()));
    EXPECT_EQ(data[1], 8);
  });
}

}  // namespace
}  // namespace ferrule::test
