// Links between survivors, from one epoch to the next.
#include <algorithm>
#include <filesystem>
#include <set>

#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

struct LinkKind {
  const char* name;
  Transport transport;
  std::size_t streams;
  bool encrypted;
};

struct KeptLinks : testing::TestWithParam<LinkKind> {
  KeptLinks() {
    cluster.options.transport = GetParam().transport;
    cluster.options.streams = GetParam().streams;
    cluster.options.algorithm = Algorithm::direct;
  }

  static void expect_large_sum(Communicator& comm) {
    Trial trial({.count = 3'000'000}, comm);
    EXPECT_TRUE(succeeds(trial.submit(comm).wait()));
    EXPECT_TRUE(trial.has_result());
  }

  static std::set<std::string> open_sockets() {
    std::set<std::string> sockets;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed_meanwhile;
      const std::string name = std::filesystem::read_symlink(entry, closed_meanwhile);
      if (name.starts_with("socket:")) sockets.insert(name);
    }
    return sockets;
  }

  /// Until every link has all its streams, on all peers.
  static void warm_up(Communicator& comm) {
    const std::size_t wanted = std::max<std::size_t>(GetParam().streams, 1) * (comm.size() - 1);
    eventually([&] {
      expect_large_sum(comm);
      int lacks_some = comm.flows().size() < wanted ? 1 : 0;
      comm.all_reduce(borrow_mut(&lacks_some, 1), Op::max).wait().value();
      return lacks_some == 0;
    });
  }

  Cluster cluster{GetParam().encrypted ? with_secret : MasterOptions{}};
};

// Rank 0 dies, so that the others also change their ranks.
TEST_P(KeptLinks, OutliveADeathWithAllTheirConnections) {
  enum { warm };
  const auto peers = cluster.spawn_group(3, [&](Communicator& comm) {
    warm_up(comm);
    const std::set<std::string> before = open_sockets();
    ++cluster.flags[warm];
    if (comm.rank() == 0) ::pause();
    EXPECT_EQ(comm.barrier(retry).wait().value().peers(), 2U);
    expect_large_sum(comm);
    EXPECT_EQ(comm.statistics().kept_links, 1U);
    EXPECT_TRUE(std::ranges::includes(before, open_sockets()));
    // The flows of this epoch count only its own bytes.
    std::uint64_t sent = 0;
    for (const Flow& flow : comm.flows())
      sent += flow.epoch == 2 ? flow.samples.back().bytes_sent : 0;
    EXPECT_NEAR(static_cast<double>(sent), 12e6, 2e6);
    comm.barrier().wait().value();
  });
  cluster.await_flag(warm, 3);
  cluster.kill(peers[0]);
}

// A link that is busy at the verdict may be closed by one end and kept by the other. Either way the
// message arrives whole, and no stale slice is taken for a new one.
TEST_P(KeptLinks, CarryMessagesThroughManyEpochs) {
  cluster.spawn_group(2, [](Communicator& comm) {
    const int other = 1 - comm.rank();
    std::vector<int> sent(2'000'000);
    std::vector<int> received(sent.size());
    for (int round = 0; round < 20; ++round) {
      std::fill(sent.begin(), sent.end(), 2 * round + comm.rank());
      Pending sending = comm.send({borrow(sent), other});
      Pending receiving = comm.receive({borrow_mut(received), other});
      // A mismatch ends the epoch.
      EXPECT_FALSE(comm.rank() == 0 ? comm.barrier().wait() : comm.refuse("a new epoch").wait());
      EXPECT_TRUE(succeeds(std::move(sending).wait()));
      EXPECT_TRUE(succeeds(std::move(receiving).wait()));
      EXPECT_EQ(std::count(received.begin(), received.end(), 2 * round + other), std::ssize(sent));
    }
    expect_large_sum(comm);
  });
}

INSTANTIATE_TEST_SUITE_P(, KeptLinks,
                         testing::Values(LinkKind{"tcp", Transport::tcp, 0, false},
                                         LinkKind{"tls", Transport::tcp, 0, true},
                                         LinkKind{"bundle", Transport::tcp, 4, false},
                                         LinkKind{"shared_memory", Transport::automatic, 0, false}),
                         [](const auto& entry) { return entry.param.name; });

}  // namespace
}  // namespace ferrule::test
