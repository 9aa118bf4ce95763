#include <csignal>
#include <deque>
#include <thread>

#include "collectives/ring/probe.h"
#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

void expect_same_ring(Communicator& comm, const std::vector<int>& ring) {
  std::vector<int> first = ring;
  comm.broadcast(borrow_mut(first), 0).wait().value();
  EXPECT_EQ(first, ring);
  EXPECT_EQ(comm.ring(), ring);
  EXPECT_EQ(std::ssize(ring), comm.size());
}

TEST(OptimizeRing, ProbesOnlyWhatIsMissingOrOldAndAdmitsNobody) {
  Cluster cluster;
  const auto after_admission = [](Communicator& comm) {
    const RingReport report = comm.optimize_ring().value();
    EXPECT_EQ(report.probes, 6U);
    expect_same_ring(comm, report.ring);
    EXPECT_EQ(comm.optimize_ring(0s).value().probes, 12U);
    for (const Collective collective : all_collectives) {
      Trial trial({collective, 300'001}, comm);
      EXPECT_TRUE(succeeds(trial.submit(comm).wait()));
      EXPECT_TRUE(trial.has_result());
    }
  };
  cluster.spawn_group(3, [&](Communicator& comm) {
    EXPECT_EQ(comm.optimize_ring().value().probes, 6U);
    cluster.flags[0] = 1;
    eventually([&] { return comm.count_waiting().wait().value().waiting == 1; });
    EXPECT_EQ(comm.optimize_ring().value().probes, 0U);
    EXPECT_EQ(comm.size(), 3);
    grow_to(comm, 4);
    after_admission(comm);
  });
  cluster.await_flag(0);
  cluster.spawn([&] {
    Communicator comm = Communicator::join(cluster.options_for(3)).value();
    after_admission(comm);
  });
}

TEST(OptimizeRing, WorksAloneAndGoesOnWithoutAPeerThatDies) {
  for (const int peers : {2, 4}) {
    Cluster cluster;
    const auto group = cluster.spawn_group(peers, [&](Communicator& comm) {
      comm.optimize_ring().value();
      if (comm.rank() == 1) {
        // The others then find it gone in the middle of their probes.
        std::thread([] { std::this_thread::sleep_for(50ms), ::raise(SIGKILL); }).detach();
        while (true) comm.optimize_ring(0s).value();
      }
      RingReport report;
      while (comm.size() == peers) report = comm.optimize_ring(0s).value();
      expect_same_ring(comm, report.ring);
    });
    cluster.await_death(group[1]);
  }
}

TEST(OptimizeRing, WithoutAMasterFailsAlikeAndLeavesTheGroupWorking) {
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[0];
    cluster.await_flag(1);
    EXPECT_TRUE(fails(comm.optimize_ring(), ErrorCode::timeout, {"no ring came"}));
    expect_working(comm);
  });
  cluster.await_flag(0, 2);
  cluster.kill_master();
  cluster.flags[1] = 1;
}

TEST(Ring, NewcomersFollowAPeerOfTheirHostOrSite) {
  Epoch epoch{.measured_ring = {3, 9, 1, 2, 1}};
  for (const auto& [host, site] : {std::pair{1U, 0U}, {2, 1}, {3, 0}, {4, 2}, {3, 0}, {5, 0}}) {
    epoch.members.push_back({.id = epoch.members.size() + 1, .host = host, .site_number = site});
  }
  EXPECT_EQ(epoch.ring(), (std::vector{2, 4, 0, 5, 1, 3}));
}

TEST(Probe, FindsTheRateOfAPathWhateverItsLength) {
  for (const double rate : {125e3, 12.5e6, 250e6}) {
    for (const Duration round_trip : {Duration(100us), Duration(50ms), Duration(300ms)}) {
      Probe probe;
      std::deque<std::pair<TimePoint, std::size_t>> echoes;
      TimePoint now;
      TimePoint wire_free;
      while (!probe.rate()) {
        while (const auto bytes = probe.next_frame(now)) {
          wire_free = std::max(wire_free, now) +
                      Duration(static_cast<std::int64_t>(1e9 * static_cast<double>(*bytes) / rate));
          echoes.emplace_back(wire_free + round_trip, *bytes);
        }
        ASSERT_FALSE(echoes.empty());
        now = echoes.front().first;
        probe.on_echo(echoes.front().second, now);
        echoes.pop_front();
      }
      const bool fills_in_time = rate * to_seconds(round_trip) < 1e6;
      EXPECT_LE(*probe.rate(), 1.05 * rate);
      EXPECT_GE(*probe.rate(), fills_in_time ? 0.8 * rate : 3e6)
          << rate << " " << to_seconds(round_trip);
      EXPECT_LT(now - TimePoint(), 7s);
    }
  }
}

}  // namespace
}  // namespace ferrule::test
