// How long a wait may take, and how much a communicator may hold.
#include <deque>
#include <thread>

#include "collectives/api/communicator_impl.h"
#include "collectives/api/settings.h"
#include "collectives/runtime/local_peer.h"
#include "engine/base/memory.h"
#include "engine/loop/reactor.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

// A guest leaves the loop once nothing has happened for a while, and here something always has.
TEST(Bounds, ReadyWithinAndAnInterruptAreHonouredWhileThereIsAlwaysWork) {
  struct Busy final : Poller {
    using Poller::Poller;
    bool poll() override { return std::this_thread::get_id() == guest; }
    bool prepare_to_sleep() override { return true; }
    std::thread::id guest;
  };
  Cluster cluster;
  cluster.spawn([&] {
    bool interrupted = false;
    JoinOptions options = cluster.options_for(0);
    options.call_timeout = 1h;
    options.interrupt = [&] { return interrupted; };
    const auto impl =
        detail::CommunicatorImpl::join(resolve_options(options).value(), false).value();
    std::optional<Busy> busy;
    impl->in_local_peer([&, guest = std::this_thread::get_id()](LocalPeer& local_peer) {
      busy.emplace(local_peer.reactor()).guest = guest;
    });
    int word = 0;
    Pending unmatched = impl->transmit(false, borrow(&word, 1), any_rank, 0, {});
    for (int tries = 0; tries < 20; ++tries) EXPECT_FALSE(unmatched.ready_within(2ms));
    interrupted = true;
    EXPECT_TRUE(fails(std::move(unmatched).wait(), ErrorCode::outcome_unknown, {"interrupted"}));
    impl->in_local_peer([&](LocalPeer&) { busy.reset(); });
  });
}

TEST(Bounds, ARollBackLeavesTheReactorFree) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 48 * mib, true});
  for (const int rank : {0, 1}) {
    cluster.spawn([&] {
      const JoinOptions options = resolve_options(cluster.options_for(rank, 2)).value();
      const auto impl = detail::CommunicatorImpl::join(options, false).value();
      std::vector<std::uint8_t> data(64 * mib, 1);
      Pending call = impl->start({.input = borrow(data), .output = borrow_mut(data)});
      if (rank == 0) {
        cluster.await_flag(0);
        impl->in_local_peer([&](LocalPeer& local_peer) {
          local_peer.abort("it is a test");
          EXPECT_FALSE(call.ready()) << "all was restored in one turn of the reactor";
        });
        impl->close();
      }
      EXPECT_FALSE(std::move(call).wait());
      EXPECT_EQ(std::count(data.begin(), data.end(), 1), std::ssize(data));
      impl->close();
      EXPECT_EQ(impl->statistics().undo_bytes, 0U);
    });
  }
}

// Packets of more than 1,023 bytes go into a queue that sends next to nothing, as a hung NIC does.
TEST(Bounds, OnlyTheReturnOfItsBufferWaitsForAStalledTransmitQueue) {
  if (::getuid() != 0) GTEST_SKIP() << "network namespaces need root";
  Cluster outer;
  outer.spawn([] {
    enum { stalled, joined, aborted };
    ASSERT_EQ(::unshare(CLONE_NEWNET), 0);
    ASSERT_EQ(std::system("ip link set lo up"), 0);
    Cluster cluster;
    cluster.options.engine = Engine::io_uring;
    cluster.options.zero_copy = ZeroCopy::always;
    cluster.spawn_group(2, [&](Communicator& comm) {
      expect_working(comm);
      ++cluster.flags[joined];
      cluster.await_flag(stalled);
      // Only rank 0 sends slices, so the credit for them cannot get stuck behind others.
      Trial trial({.collective = Collective::broadcast, .count = 4'000'000}, comm);
      Pending call = trial.submit(comm);
      if (comm.rank() == 0) {
        eventually([] {
          return std::system("tc -s class show dev lo | grep -q 'backlog .*[1-9]p'") == 0;
        });
        comm.abort();
        EXPECT_FALSE(call.ready_within(100ms)) << "the kernel has not pinned the buffer";
        EXPECT_FALSE(comm.flows().empty());
        cluster.flags[aborted] = 1;
      }
      EXPECT_FALSE(std::move(call).wait());
      EXPECT_TRUE(trial.has_input());
    });
    cluster.await_flag(joined, 2);
    ASSERT_EQ(
        std::system(
            "tc qdisc add dev lo root handle 1: htb default 1 &&"
            "tc class add dev lo parent 1: classid 1:1 htb rate 8bit burst 1 cburst 1 quantum 1500 "
            "&&"
            "tc class add dev lo parent 1: classid 1:2 htb rate 10gbit quantum 1500 &&"
            "tc filter add dev lo parent 1: protocol ip u32 match u16 0 0xfc00 at 2 flowid 1:2"),
        0);
    cluster.flags[stalled] = 1;
    cluster.await_flag(aborted);
    ASSERT_EQ(std::system("tc qdisc del dev lo root"), 0);
  });
}

TEST(Bounds, CloseGivesEverythingBackAndTheCommunicatorStillAnswers) {
  Cluster cluster;
  cluster.options.reactors = 2;
  cluster.spawn([&] {
    // The first communicator loads what the process then keeps, a sanitizer's thread among it.
    JoinOptions alone = cluster.options_for(0);
    alone.group = "alone";
    Communicator::join(alone).value();
    const Resources before = Resources::now();
    Communicator comm = Communicator::join(cluster.options_for(0, 2)).value();
    Trial trial({.count = 4'000'000}, comm);
    Pending call = trial.submit(comm);
    eventually([&] { return call.ready(); });
    EXPECT_GT(comm.statistics().undo_bytes, 0U);
    comm.close();
    eventually([&] { return Resources::now() == before; });
    EXPECT_EQ(comm.statistics().undo_bytes + comm.statistics().staging_bytes, 0U);
    EXPECT_TRUE(succeeds(std::move(call).wait()));
    EXPECT_TRUE(trial.has_result());
    EXPECT_FALSE(comm.flows().empty());
    EXPECT_TRUE(fails(comm.barrier().wait(), ErrorCode::closed));
    comm.abort();
  });
  cluster.spawn([&] {
    Communicator comm = Communicator::join(cluster.options_for(1, 2)).value();
    Trial({.count = 4'000'000}, comm).submit(comm).wait().value();
  });
}

TEST(Bounds, AnUndoCopyThatGoesUnusedIsFreedWhileSmallCallsGoOn) {
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.spawn_group(2, [](Communicator& comm) {
    for (int round = 0; round < 2; ++round) {
      Trial large({.count = 8'000'000}, comm);
      large.submit(comm).wait().value();
      EXPECT_TRUE(large.has_result());
      EXPECT_GT(comm.statistics().undo_bytes, 16 * mib);
      eventually([&] {
        Trial({.count = 50'000}, comm).submit(comm).wait().value();
        std::uint64_t held = round == 0 ? comm.statistics().undo_bytes : 0;
        comm.all_reduce(borrow_mut(&held, 1), Op::max).wait().value();
        return held <= 6 * mib;
      });
    }
  });
}

// The middlebox stalls within the first slice, so all that is ever sent is in flight at once.
TEST(Bounds, MaxInFlightBytesIsACeilingForCollectivesAndForMessages) {
  static constexpr std::size_t ceiling = 1 * mib;
  for (const bool messages : {false, true}) {
    enum { stalled, posted };
    static constexpr CallOptions brief{.timeout = 1s};
    Cluster cluster;
    cluster.options.reactors = 2;
    cluster.options.max_in_flight_bytes = ceiling;
    const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 100 * kib, true, stalled});
    cluster.spawn_group(2, [&](Communicator& comm) {
      std::deque<Trial> trials;
      std::vector<Pending> calls;
      for (int index = 0; index < 8; ++index) {
        trials.emplace_back(Spec{.collective = Collective::broadcast, .count = mib}, comm);
      }
      ++cluster.flags[posted];
      cluster.await_flag(posted, 2);
      for (Trial& trial : trials) {
        const BorrowMut data = trial.request().output;
        calls.push_back(!messages          ? trial.submit(comm, brief)
                        : comm.rank() == 0 ? comm.send({as_borrow(data), 1}, brief)
                                           : comm.receive({data, 0}, brief));
      }
      for (Pending& call : calls) EXPECT_FALSE(std::move(call).wait());
      const auto sent = comm.statistics().bytes_sent;
      EXPECT_EQ(cluster.flags[stalled], 1);
      EXPECT_LE(sent[0] + sent[1], ceiling);
    });
  }
}

}  // namespace
}  // namespace ferrule::test
