#include <csignal>

#include "master/status/status.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

enum { founded, master_gone, worked };

TEST(MasterRestart, OperationsGoOnAndAdmissionWaitsForTheSuccessor) {
  Cluster cluster;
  cluster.spawn_group(3, [&](Communicator& comm) {
    ++cluster.flags[founded];
    cluster.await_flag(master_gone);
    for (const Collective collective : all_collectives) {
      Trial trial({.collective = collective, .count = 100'000}, comm);
      EXPECT_EQ(trial.submit(comm).wait().value().epoch, 1U);
      EXPECT_TRUE(trial.has_result());
    }
    EXPECT_EQ(comm.admit_peers().value(), 0U);
    ++cluster.flags[worked];
    grow_to(comm, 4);
    expect_working(comm);
  });
  cluster.await_flag(founded, 3);
  cluster.kill_master();
  cluster.flags[master_gone] = 1;
  cluster.spawn([&] {
    Communicator comm = Communicator::join(cluster.options_for(3)).value();
    EXPECT_EQ(comm.rank(), 3);
    expect_working(comm);
  });
  cluster.await_flag(worked, 3);
  cluster.start_master({.founding_delay = 1h});
}

/// The master and the last rank die in the middle of an operation, and a successor comes.
void lose_master_and_peer(int peers, const MasterOptions& successor,
                          const std::function<void(const Result<Report>&, const Trial&)>& check) {
  Cluster cluster;
  cluster.options.peer_timeout = 2s;
  cluster.options.master_timeout = peers == 2 && !successor.allow_minority ? 4s : 60s;
  const Middlebox middlebox(cluster, peers - 1, {Middlebox::Fault::stall, 8 << 20, true, 0});
  const auto group = cluster.spawn_group(peers, [&](Communicator& comm) {
    Trial trial({.count = 8'000'000}, comm);
    check(trial.submit(comm, retry).wait(), trial);
  });
  cluster.await_flag(0);
  cluster.kill_master();
  cluster.kill(group.back());
  cluster.start_master(successor);
  for (int rank = 0; rank + 1 < peers; ++rank) cluster.await(group[rank]);
}

TEST(MasterRestart, TheSuccessorSettlesAFailureThatItNeverSaw) {
  lose_master_and_peer(3, {}, [](const Result<Report>& outcome, const Trial& trial) {
    EXPECT_EQ(outcome.value().peers(), 2U);
    EXPECT_TRUE(trial.has_result(2));
  });
}

TEST(MasterRestart, WithoutAMajorityTheOutcomeIsUnknownAndTheInputIsBack) {
  lose_master_and_peer(2, {}, [](const Result<Report>& outcome, const Trial& trial) {
    EXPECT_TRUE(fails(outcome, ErrorCode::outcome_unknown, {"no verdict"}));
    EXPECT_TRUE(trial.has_input());
  });
}

TEST(MasterRestart, TheOperatorsWordLetsAMinorityGoOn) {
  lose_master_and_peer(2, {.allow_minority = true},
                       [](const Result<Report>& outcome, const Trial& trial) {
                         EXPECT_EQ(outcome.value().peers(), 1U);
                         EXPECT_TRUE(trial.has_result(1));
                       });
}

TEST(MasterRestart, AMasterThatWasFrozenEvictsNobody) {
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.spawn_group(3, [&](Communicator& comm) {
    ++cluster.flags[founded];
    cluster.await_flag(master_gone);
    const auto until = std::chrono::steady_clock::now() + 2 * cluster.options.peer_timeout;
    for (int stop = 0; stop == 0;) {
      stop = std::chrono::steady_clock::now() > until ? 1 : 0;
      comm.all_reduce(borrow_mut(&stop, 1), Op::min).wait().value();
    }
    ++cluster.flags[worked];
    grow_to(comm, 4);
    expect_working(comm);
  });
  cluster.await_flag(founded, 3);
  cluster.kill_master();
  cluster.start_master({.founding_delay = 1h});
  cluster.await(cluster.spawn([&] {
    eventually([&] {
      const Status status = fetch_status(cluster.options.master).value();
      return std::count_if(status.peers.begin(), status.peers.end(),
                           [](const StatusRow& row) { return row.state == "member"; }) == 3;
    });
  }));
  Cluster::freeze(cluster.master());
  cluster.flags[master_gone] = 1;
  cluster.await_flag(worked, 3);
  ::kill(cluster.master(), SIGCONT);
  cluster.spawn([&] {
    Communicator comm = Communicator::join(cluster.options_for(3)).value();
    EXPECT_EQ(comm.size(), 4);
    expect_working(comm);
  });
}

TEST(MasterRestart, WithoutASuccessorALossFailsAtOnceAndNamesTheLink) {
  Cluster cluster;
  cluster.options.peer_timeout = 30min;
  cluster.options.call_timeout = 1h;
  cluster.options.master_timeout = 0s;
  const auto peers = cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[0];
    cluster.await_flag(1);
    expect_working(comm);
    ++cluster.flags[2];
    cluster.await_flag(2, 2);
    if (comm.rank() == 1) ::raise(SIGKILL);
    EXPECT_TRUE(
        fails(comm.barrier().wait(), ErrorCode::outcome_unknown, {"link to rank 1 (peer-1)"}));
  });
  cluster.await_flag(0, 2);
  cluster.kill_master();
  cluster.flags[1] = 1;
  cluster.await_death(peers[1]);
}

}  // namespace
}  // namespace ferrule::test
