// Peers that cannot be dialled. On loopback, a peer that advertises a dead address is one.
// tests/lab has the same behind real NATs.
#include <sys/resource.h>

#include "engine/base/diagnostics.h"
#include "engine/link/relay.h"
#include "engine/loop/reactor.h"
#include "master/status/status.h"
#include "tests/support/cluster.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

/// Each peer whose index is given gets a dead address of its own.
class ClosedPeers {
 public:
  ClosedPeers(Cluster& cluster, std::initializer_list<int> indices) {
    for (const int index : indices)
      ports_[index] = reserve_port(fmt::format("127.0.1.{}", index + 1));
    cluster.adjust = [this](int index, JoinOptions& options) {
      if (ports_.contains(index)) options.advertise = address_of(index);
    };
  }
  [[nodiscard]] std::string address_of(int index) const {
    return local_address(ports_.at(index)).text();
  }

 private:
  std::map<int, Descriptor> ports_;
};

/// Every pair is used, and in each direction by one end alone, which must then open the link.
void expect_all_links_work(Communicator& comm) {
  for (int from = 0; from < comm.size(); ++from) {
    for (int to = 0; to < comm.size(); ++to) {
      int word = 10 * from + to;
      if (from == to) continue;
      if (comm.rank() == from) comm.send({borrow(&word, 1), to}).wait().value();
      if (comm.rank() != to) continue;
      comm.receive({borrow_mut(&(word = -1), 1), from}).wait().value();
      EXPECT_EQ(word, 10 * from + to);
    }
  }
  Trial trial({.count = 2'000'000}, comm);
  const Report report = trial.submit(comm).wait().value();
  EXPECT_TRUE(trial.has_result());
  EXPECT_EQ(report.epoch, 1U);
}

std::string reaches(const Cluster& cluster) {
  std::string text;
  const Status status = fetch_status(cluster.options.master, {}).value();
  for (const StatusRow& row : status.peers) {
    text += row.reach + " ";
  }
  return text;
}

TEST(Reach, AClosedPeerDialsWhateverItsRank) {
  for (const int closed : {0, 1, 2}) {
    Cluster cluster;
    const ClosedPeers peers(cluster, {closed});
    cluster.options.reactors = 2;
    cluster.spawn_group(3, expect_all_links_work);
  }
}

TEST(Reach, TwoClosedPeersMeetAtAMember) {
  for (const MasterOptions& master : {MasterOptions{}, with_secret}) {
    Cluster cluster(master);
    const ClosedPeers peers(cluster, {0, 2});
    cluster.options.reactors = 2;
    cluster.options.streams = master.secret.empty() ? 0 : 3;
    cluster.spawn_group(3, [&](Communicator& comm) {
      if (master.secret.empty()) {
        EXPECT_EQ(reaches(cluster), "relayed open relayed ");
      }
      expect_all_links_work(comm);
    });
  }
}

TEST(Reach, ClosedPeersMeetAtTheMasterAndOutliveIt) {
  enum { worked, restarted };
  MasterOptions master = with_secret;
  master.relay = true;
  Cluster cluster(master);
  const ClosedPeers peers(cluster, {0, 1, 2});
  cluster.spawn_group(3, [&](Communicator& comm) {
    expect_all_links_work(comm);
    ++cluster.flags[worked];
    cluster.await_flag(restarted);
    Trial trial({.count = 1'000'000}, comm);
    EXPECT_EQ(trial.submit(comm, retry).wait().value().peers(), 3U);
    EXPECT_TRUE(trial.has_result());
  });
  cluster.await_flag(worked, 3);
  cluster.kill_master();
  cluster.start_master(master);
  cluster.flags[restarted] = 1;
}

TEST(Reach, TheMasterTakesOverFromAMemberThatRelayed) {
  Cluster cluster(MasterOptions{.relay = true});
  const ClosedPeers peers(cluster, {1, 2});
  const auto pids = cluster.spawn_group(3, [&](Communicator& comm) {
    expect_all_links_work(comm);
    comm.barrier(retry).wait().value();
    if (comm.members()->at(comm.rank()).name == "peer-0") ::raise(SIGKILL);
    int value = 1;
    EXPECT_EQ(comm.all_reduce(borrow_mut(&value, 1), Op::sum, retry).wait().value().peers(), 2U);
    EXPECT_EQ(value, 2);
  });
  cluster.await_death(pids[0]);
}

TEST(Reach, ANewcomerWithoutAWayIsToldWhatToDoAndNeverCounted) {
  enum { founded, refused };
  Cluster cluster;
  cluster.options.peer_timeout = 2s;
  const ClosedPeers peers(cluster, {0, 1});
  cluster.spawn_group(1, [&](Communicator& comm) {
    cluster.flags[founded] = 1;
    eventually([&] {
      EXPECT_EQ(comm.count_waiting().wait().value().waiting, 0U);
      return cluster.flags[refused] == 1;
    });
    EXPECT_EQ(comm.barrier().wait().value().epoch, 1U);
  });
  cluster.await_flag(founded);
  cluster.spawn([&] {
    const std::string address = peers.address_of(1);
    EXPECT_TRUE(fails(Communicator::join(cluster.options_for(1)), ErrorCode::unreachable,
                      {"peer-0", peers.address_of(0), address, "Connection refused",
                       "port " + address.substr(address.rfind(':') + 1), "--relay"}));
    cluster.flags[refused] = 1;
  });
}

TEST(Reach, TwoClosedFoundersAreBothTold) {
  Cluster cluster;
  cluster.options.peer_timeout = 2s;
  const ClosedPeers peers(cluster, {0, 1});
  for (const int index : {0, 1}) {
    cluster.spawn([&] {
      EXPECT_TRUE(fails(Communicator::join(cluster.options_for(index, 2)), ErrorCode::unreachable,
                        {"peer-0", "peer-1", "--relay"}));
    });
  }
}

TEST(Reach, AStalledLineFailsOverBeforeItsPeerIsEvicted) {
  Cluster cluster(MasterOptions{.backup = " 127.0.0.2\n"});
  cluster.options.peer_timeout = 4s;
  cluster.options.backup = "127.0.0.2";
  const Middlebox middlebox(cluster, {Middlebox::Fault::stall, 500, true}, 1);
  const auto work = [&](Communicator& comm) {
    grow_to(comm, 4);
    EXPECT_EQ(comm.members()->at(1).name, "peer-1");
    expect_working(comm);
  };
  cluster.spawn_group(3, work);
  cluster.await_flag(0);
  cluster.spawn([&] {
    auto comm = Communicator::join(cluster.options_for(3)).value();
    work(comm);
  });
}

TEST(Reach, AMastersBackupMustBeOneOfItsAddresses) {
  Cluster cluster;
  cluster.spawn([] {
    for (const char* backup : {"0.0.0.0", "eth1", "127.0.0.2:x"}) {
      EXPECT_TRUE(fails(Master::start({.listen = "127.0.0.1:0", .backup = backup}),
                        ErrorCode::invalid_argument, {"backup", backup}));
    }
  });
}

TEST(Reach, ARelayLeavesItsProcessHalfOfItsDescriptors) {
  Cluster cluster;
  cluster.spawn([] {
    const rlimit files{64, 64};
    ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &files), 0);
    const auto reactor = Reactor::start({.engine = Engine::epoll}).value();
    reactor->call([&] {
      Relay relay(*reactor);
      std::vector<Descriptor> askers;
      for (std::uint32_t ticket = 1; ticket <= 18; ++ticket) {
        int ends[2];
        ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
        askers.emplace_back(ends[0]);
        relay.meet({{.call = 7, .tag = ticket}, Connection(Descriptor(ends[1])), Descriptor()});
      }
      EXPECT_EQ(std::ranges::count_if(askers, has_hung_up), 2);
      relay.close_epochs([](std::uint64_t epoch) { return epoch == 7; });
      EXPECT_EQ(std::ranges::count_if(askers, has_hung_up), 18);
    });
  });
}

}  // namespace
}  // namespace ferrule::test
