// Joining, leaving and groups, with nobody failing but newcomers.
#include <csignal>
#include <thread>

#include "master/status/status.h"
#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

void await_waiting(Communicator& comm, std::size_t count) {
  eventually([&] { return comm.count_waiting().wait().value().waiting == count; });
}

TEST(Membership, ANewcomerWaitsUntilTheMembersAdmitIt) {
  enum { founded, joined };
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    EXPECT_EQ(comm.admit_peers().value(), 0U);
    ++cluster.flags[founded];
    // The question is answered alike on both, with an operation in flight.
    for (std::size_t waiting = 0; waiting == 0;) {
      Trial trial({.count = 300'000}, comm);
      Pending pending = trial.submit(comm);
      waiting = comm.count_waiting().wait().value().waiting;
      EXPECT_EQ(std::move(pending).wait().value().peers(), 2U);
      EXPECT_TRUE(trial.has_result());
    }
    expect_working(comm);
    EXPECT_EQ(cluster.flags[joined], 0);
    comm.barrier().wait().value();
    EXPECT_EQ(comm.admit_peers().value(), 1U);
    EXPECT_EQ(comm.members()->back().site, "oslo");
    expect_working(comm);
  });
  cluster.await_flag(founded, 2);
  cluster.options.site = " oslo\n";
  cluster.spawn([&] {
    Communicator comm = Communicator::join(cluster.options_for(-5)).value();
    cluster.flags[joined] = 1;
    EXPECT_EQ(comm.rank(), 2);
    expect_working(comm);
  });
}

TEST(Membership, ShrinksToOneAndGrowsAgain) {
  Cluster cluster;
  cluster.spawn_group(3, [&](Communicator& comm) {
    expect_working(comm);
    if (comm.rank() != 1) {
      comm.close();
      EXPECT_TRUE(fails(comm.barrier().wait(), ErrorCode::closed));
      ++cluster.flags[0];
      return;
    }
    cluster.await_flag(0, 2);
    // The caller still believes in three, so its call must not run among one.
    EXPECT_EQ(comm.size(), 3);
    EXPECT_TRUE(
        fails(comm.barrier().wait(), ErrorCode::peer_lost, {"barrier #", "group 0", "left"}));
    comm.barrier(retry).wait().value();
    EXPECT_EQ(std::pair(comm.rank(), comm.size()), std::pair(0, 1));
    expect_working(comm);
    await_waiting(comm, 2);
    EXPECT_EQ(comm.admit_peers().value(), 2U);
    expect_working(comm);
  });
  cluster.await_flag(0, 2);
  for (const int index : {3, 4}) {
    cluster.spawn([&] {
      Communicator comm = Communicator::join(cluster.options_for(index)).value();
      expect_working(comm);
    });
  }
}

TEST(Membership, LeavingAtOnceCostsNobodyItsLastResult) {
  for (const std::size_t count : {1, 1, 1, 1, 50'000, 2'000'000}) {
    Cluster cluster;
    cluster.spawn_group(5, [&](Communicator& comm) {
      Trial trial({.count = count}, comm);
      EXPECT_EQ(trial.submit(comm).wait().value().peers(), 5U);
      EXPECT_TRUE(trial.has_result());
    });
  }
}

TEST(Membership, GroupsChangeIndependentlyAndAreCounted) {
  enum { counted, left };
  Cluster cluster;
  cluster.options.group = "large";
  cluster.spawn_group(3, [&](Communicator& comm) {
    eventually([&] { return comm.census().groups == 2; });
    const Census census = comm.census();
    EXPECT_EQ(std::tuple(census.peers_in_run, census.peers_in_group, census.largest_group),
              std::tuple(5U, 3U, 3U));
    ++cluster.flags[counted];
    eventually([&] { return comm.census().peers_in_run == 4; });
    EXPECT_EQ(comm.barrier().wait().value().epoch, 1U);
    ++cluster.flags[left];
  });
  cluster.options.group = "small";
  cluster.spawn_group(2, [&](Communicator& comm) {
    cluster.await_flag(counted, 3);
    if (comm.rank() == 0) cluster.await_flag(left, 3);
  });
}

TEST(Membership, ThirtyTwoPeersThatStartAtOnceFormOneGroup) {
  const int peers = sanitized ? 12 : 32;
  Cluster cluster;
  cluster.options.port = local_address(reserve_port("127.0.0.1")).port();
  cluster.adjust = [&](int index, JoinOptions& options) {
    if (index % 2 == 0) options.transport = Transport::automatic;
    ++cluster.flags[0];
    cluster.await_flag(0, peers);
  };
  cluster.spawn_group(peers, [&](Communicator& comm) {
    EXPECT_EQ(comm.size(), peers);
    for (const Collective collective : all_collectives) {
      Trial trial({.collective = collective, .count = 3000, .root = 7}, comm);
      EXPECT_EQ(trial.submit(comm).wait().value().epoch, 1U);
      EXPECT_TRUE(trial.has_result());
    }
  });
}

TEST(Membership, FoundersThatFallBelowMinPeersWaitForAnother) {
  Cluster cluster;
  const auto waiting = [&](std::size_t count) {
    eventually([&] { return fetch_status(cluster.options.master).value().peers.size() == count; });
  };
  const auto found = [&](int index) {
    Communicator comm = Communicator::join(cluster.options_for(index, 2)).value();
    EXPECT_EQ(comm.size(), 2);
    expect_working(comm);
  };
  const pid_t has_failed = cluster.spawn([&] { found(0); });
  cluster.await(cluster.spawn([&] { waiting(1); }));
  Cluster::freeze(has_failed);
  cluster.spawn([&] { found(1); });
  cluster.await(cluster.spawn([&] { waiting(2); }));
  cluster.kill(has_failed);
  cluster.await(cluster.spawn([&] {
    eventually([&] { return !fetch_status(cluster.options.master).value().departures.empty(); });
  }));
  cluster.spawn([&] { found(2); });
}

TEST(Membership, ASplitWithADeathInsideFailsOnAllSurvivors) {
  enum { joined, frozen, splitting };
  Cluster cluster;
  const auto peers = cluster.spawn_group(4, [&](Communicator& comm) {
    ++cluster.flags[joined];
    cluster.await_flag(frozen);
    // The reactor of the new group exists only once the colours have been told.
    const std::jthread watcher([&, before = Resources::now().threads + 1] {
      eventually([&] { return Resources::now().threads > before; });
      ++cluster.flags[splitting];
    });
    EXPECT_TRUE(fails(comm.split(comm.rank() % 2, 0), ErrorCode::peer_lost, {"split", "peer-3"}));
    Communicator part = comm.split(comm.rank() % 2, 0).value();
    EXPECT_EQ(part.size(), comm.rank() == 1 ? 1 : 2);
    expect_working(part);
  });
  cluster.await_flag(joined, 4);
  Cluster::freeze(cluster.master());
  cluster.flags[frozen] = 1;
  cluster.await_flag(splitting, 4);
  cluster.kill(peers[3]);
  ::kill(cluster.master(), SIGCONT);
}

TEST(Membership, AnAdvertisedPortDoesNotMove) {
  Cluster cluster;
  const Descriptor taken = listen_for_children();
  cluster.options.port = local_address(taken).port();
  cluster.spawn([&] {
    JoinOptions options = cluster.options_for(0);
    options.advertise = "127.0.0.1:9";
    EXPECT_TRUE(fails(Communicator::join(options), ErrorCode::system, {"in use", "advertised"}));
    options.advertise = "127.0.0.1";
    EXPECT_TRUE(succeeds(Communicator::join(options)));
  });
}

// Its dead port is at the members' IP address, so no trial dial shows it beforehand.
TEST(Newcomers, OneThatCannotBeReachedIsRefusedWithBothEndsNamed) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[0];
    await_waiting(comm, 1);
    EXPECT_EQ(comm.admit_peers().value(), 0U);
    EXPECT_EQ(comm.size(), 2);
    expect_working(comm);
  });
  cluster.await_flag(0, 2);
  const Descriptor nobody_listens = reserve_port("127.0.0.1");
  cluster.options.advertise = local_address(nobody_listens).text();
  cluster.spawn([&] {
    EXPECT_TRUE(
        fails(Communicator::join(cluster.options_for(2)), ErrorCode::outcome_unknown,
              {"cannot reach", "peer-2", cluster.options.advertise, "at 127.0.0.1:", "refused"}));
  });
}

TEST(Newcomers, AFrozenMajorityOfThemDoesNoHarm) {
  enum { founded, seen, frozen };
  Cluster cluster;
  cluster.spawn_group(1, [&](Communicator& comm) {
    cluster.flags[founded] = 1;
    await_waiting(comm, 3);
    cluster.flags[seen] = 1;
    cluster.await_flag(frozen);
    EXPECT_EQ(comm.admit_peers().value(), 0U);
    expect_working(comm);
  });
  cluster.await_flag(founded);
  cluster.options.peer_timeout = 2s;
  std::vector<pid_t> newcomers;
  for (const int index : {1, 2, 3}) {
    newcomers.push_back(
        cluster.spawn_service([&] { (void)Communicator::join(cluster.options_for(index)); }));
  }
  cluster.await_flag(seen);
  for (const pid_t newcomer : newcomers) Cluster::freeze(newcomer);
  cluster.flags[frozen] = 1;
}

TEST(Newcomers, DyingAtAnyStepOfJoiningDoesNoHarm) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[0];
    for (int stop = 0; stop == 0;) {
      comm.admit_peers().value();
      int values[] = {1, cluster.flags[1]};
      const Report report = comm.all_reduce(borrow_mut(values), Op::sum, retry).wait().value();
      EXPECT_EQ(values[0], 2);
      EXPECT_EQ(report.peers(), 2U);
      stop = values[1];
    }
  });
  cluster.await_flag(0, 2);
  // The delays sweep from before the connection to after the admission.
  for (int delay_us = 100; delay_us < 40'000; delay_us += delay_us / 6) {
    cluster.await_death(cluster.spawn([&] {
      sigevent death{};
      death.sigev_notify = SIGEV_SIGNAL;
      death.sigev_signo = SIGKILL;
      timer_t timer{};
      const itimerspec delay{{}, {0, delay_us * 1000L}};
      ::timer_create(CLOCK_MONOTONIC, &death, &timer);
      ::timer_settime(timer, 0, &delay, nullptr);
      const auto comm = Communicator::join(cluster.options_for(2));
      while (true) ::pause();
    }));
  }
  cluster.flags[1] = 1;
}

}  // namespace
}  // namespace ferrule::test
