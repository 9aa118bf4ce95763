// Who pays for a link that keeps failing. tests/lab/blame_test.py has the faults of whole hosts.
#include <sys/socket.h>

#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

/// Resets this process's TCP connections with other peers.
void reset_links(const std::string& master) {
  for (int number = 3; number < 200; ++number) {
    sockaddr_storage other{};
    socklen_t length = sizeof(other);
    if (::getpeername(number, reinterpret_cast<sockaddr*>(&other), &length) == 0 &&
        other.ss_family == AF_INET &&
        Address(reinterpret_cast<sockaddr*>(&other), length).text() != master) {
      ::shutdown(number, SHUT_RDWR);
    }
  }
}

TEST(Blame, APipelineKeepsItsPeersThroughAnyNumberOfResets) {
  Cluster cluster;
  cluster.spawn_group(3, [&](Communicator& comm) {
    std::uint64_t epoch = 0;
    for (int token = 0, step = 0; token >= 0; ++step) {
      const auto pass = [&] {
        comm.send({borrow(&token, 1), (comm.rank() + 1) % 3}).wait().value();
      };
      if (comm.rank() == 0) {
        token = epoch > 12 ? -1 : step;
        pass();
      }
      epoch = comm.receive({borrow_mut(&token, 1), (comm.rank() + 2) % 3}).wait().value().epoch;
      EXPECT_TRUE(token == step || token == -1);
      if (comm.rank() != 0) pass();
      if (comm.rank() == 1 && token >= 0) reset_links(cluster.options.master);
    }
    EXPECT_EQ(comm.barrier().wait().value().peers(), 3U);
  });
}

// Only rank 0 dials rank 1, so there one link alone fails, and says nothing about its ends. The
// dead port is at the others' IP address, so no trial dial shows it beforehand.
TEST(Blame, APeerThatNobodyCanDialGoesWhateverItsRank) {
  for (const int sick : {1, 2}) {
    Cluster cluster;
    const Descriptor nobody_listens = reserve_port("127.0.0.1");
    cluster.options.algorithm = Algorithm::direct;
    cluster.adjust = [&](int index, JoinOptions& options) {
      if (index == sick) options.advertise = local_address(nobody_listens).text();
    };
    const auto spawn = [&](int index) {
      return cluster.spawn([&] {
        const auto run = [&]() -> Result<Communicator> {
          // If it goes before the founding has ended, the others found the group with a fourth.
          auto comm = Communicator::join(cluster.options_for(index, 3));
          if (!comm || comm->members()->back().name == "peer-3") return comm;
          const auto outcome = Trial({.count = 100'000}, *comm).submit(*comm, retry).wait();
          return outcome ? std::move(comm) : outcome.error();
        };
        auto comm = run();
        if (index == sick) {
          EXPECT_TRUE(fails(comm, ErrorCode::outcome_unknown, {"evicted", "cannot reach"}));
          return;
        }
        grow_to(comm.value(), 3);
        expect_working(*comm);
      });
    };
    const pid_t peers[] = {spawn(0), spawn(1), spawn(2)};
    cluster.await(peers[sick]);
    spawn(3);
  }
}

TEST(Blame, OfTwoFoundersTheOneThatCanDialDoes) {
  Cluster cluster;
  const Descriptor nobody_listens = reserve_port("127.0.0.1");
  cluster.options.reactors = 2;
  cluster.adjust = [&](int index, JoinOptions& options) {
    if (index == 1) options.advertise = local_address(nobody_listens).text();
  };
  cluster.spawn_group(2, [](Communicator& comm) {
    Trial trial({.count = 2'000'000}, comm);
    EXPECT_EQ(trial.submit(comm).wait().value().peers(), 2U);
    EXPECT_TRUE(trial.has_result());
  });
}

TEST(Blame, TwoFoundersThatCannotConnectAreBothToldSo) {
  Cluster cluster;
  const Descriptor nobody_listens = reserve_port("127.0.0.1");
  cluster.options.advertise = local_address(nobody_listens).text();
  for (const int index : {0, 1}) {
    cluster.spawn([&] {
      EXPECT_TRUE(fails(Communicator::join(cluster.options_for(index, 2)), ErrorCode::unreachable,
                        {"peer-0", "peer-1", "refused", "no member could be blamed"}));
    });
  }
}

TEST(Blame, APeerThatWaitsForAMessageOfTheLaggardIsNoLaggard) {
  enum { posted, ended };
  Cluster cluster;
  cluster.spawn_group(4, [&](Communicator& comm) {
    int word = 0;
    if (comm.rank() == 3) return cluster.await_flag(ended, 3);
    if (comm.rank() == 2) {
      Pending message = comm.receive({borrow_mut(&word, 1), 3});
      cluster.flags[posted] = 1;
      EXPECT_TRUE(fails(std::move(message).wait(), ErrorCode::peer_lost, {"peer-3"}));
    }
    cluster.await_flag(posted);
    EXPECT_TRUE(fails(comm.barrier({.timeout = 500ms}).wait(), ErrorCode::timeout));
    EXPECT_EQ(comm.barrier(retry).wait().value().peers(), 3U);
    ++cluster.flags[ended];
  });
}

}  // namespace
}  // namespace ferrule::test
