// Which paths the bytes take, and what the library costs its host.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "tests/support/cluster.h"
#include "tests/support/trial.h"

#ifndef FERRULE_SANITIZED
namespace {
std::atomic<std::size_t> allocations{0};
}

// Not inlined, or GCC would see `free` meet `new` and warn.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t) noexcept { std::free(data); }
#endif

namespace ferrule::test {
namespace {

/// With three peers a partial sum goes out of a slot as well as into one.
constexpr int ring_peers = 3;

Statistics run_large(Communicator& comm) {
  for (const bool in_place : {true, false}) {
    Trial trial({.count = 2'400'001, .in_place = in_place}, comm);
    EXPECT_TRUE(succeeds(trial.submit(comm).wait()));
    EXPECT_TRUE(trial.has_result());
  }
  return comm.statistics();
}

/// Whether this user may lock what the peers of one test register and send without copying.
bool has_memlock_room() { return ::getuid() == 0; }

TEST(IoUring, UsesRegisteredSlotsBothWays) {
  if (!has_memlock_room()) GTEST_SKIP() << "other processes of this user share its memlock limit";
  Cluster cluster;
  cluster.options.zero_copy = ZeroCopy::never;
  cluster.options.algorithm = Algorithm::ring;
  cluster.spawn_group(ring_peers, [](Communicator& comm) {
    const Statistics statistics = run_large(comm);
    EXPECT_EQ(statistics.engine, Engine::io_uring);
    EXPECT_GT(statistics.registered_sends, 0U);
    EXPECT_GT(statistics.registered_receives, 0U);
    EXPECT_EQ(statistics.zero_copy_sends, 0U);
  });
}

TEST(IoUring, KeepsZeroCopyWhenForcedAndDropsItWhenTheKernelCopies) {
  if (!has_memlock_room()) GTEST_SKIP() << "other processes of this user share its memlock limit";
  for (const ZeroCopy zero_copy : {ZeroCopy::always, ZeroCopy::automatic}) {
    Cluster cluster;
    cluster.options.zero_copy = zero_copy;
    cluster.options.algorithm = Algorithm::ring;
    cluster.spawn_group(ring_peers, [&](Communicator& comm) {
      const Statistics first = run_large(comm);
      const Statistics second = run_large(comm);
      EXPECT_GT(first.zero_copy_sends, 0U);
      EXPECT_EQ(second.zero_copy_sends > first.zero_copy_sends, zero_copy == ZeroCopy::always);
      EXPECT_EQ(second.zero_copy_dropped, zero_copy == ZeroCopy::always ? 0U : 1U);
    });
  }
}

TEST(IoUring, WorksUnderAMemlockLimitOf64KiB) {
  Cluster cluster;
  cluster.options.zero_copy = ZeroCopy::always;
  cluster.adjust = [](int, JoinOptions&) {
    const rlimit limit{64 << 10, 64 << 10};
    EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    become_nobody();
  };
  cluster.spawn_group(2, [](Communicator& comm) {
    const Statistics statistics = run_large(comm);
    EXPECT_EQ(statistics.registered_receives, 0U);
    // Newer kernels charge the ring itself to the limit, and then it is epoll's turn.
    EXPECT_EQ(statistics.zero_copy_dropped, statistics.engine == Engine::io_uring ? 1U : 0U);
  });
}

TEST(IoUring, DeniedBySeccompMeansEpollAndTheLogSaysSo) {
  Cluster cluster;
  for (const int index : {0, 1}) {
    cluster.spawn([&] {
      deny_system_call(SYS_io_uring_setup);
      JoinOptions options = cluster.options_for(index, 2);
      options.engine = Engine::io_uring;
      EXPECT_TRUE(
          fails(Communicator::join(options), ErrorCode::system, {"io_uring", "not permitted"}));
      options.engine = Engine::automatic;
      options.debug = true;
      testing::internal::CaptureStderr();
      Communicator comm = Communicator::join(options).value();
      EXPECT_EQ(run_large(comm).engine, Engine::epoll);
      comm.close();
      EXPECT_NE(testing::internal::GetCapturedStderr().find("uses epoll"), std::string::npos);
    });
  }
}

TEST(Reactors, OneOperationSpreadsOverThoseThatAllPeersHave) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.adjust = [](int index, JoinOptions& options) {
      options.reactors = index == 0 ? 4 : 3;
      if (index == 1) options.cores.assign(3, ::sched_getcpu());
    };
    cluster.spawn_group(ring_peers, [](Communicator& comm) {
      const auto sent = run_large(comm).bytes_sent;
      for (std::size_t reactor = 0; reactor < sent.size(); ++reactor) {
        EXPECT_EQ(sent[reactor] > (4U << 20), reactor < 3) << reactor;
      }
      expect_working(comm);
    });
  }
}

TEST(Addresses, WorkAsIpv6AndAsAHostNameWithStraySpace) {
  Cluster six("::1");
  six.spawn_group(2, run_large);
  Cluster named;
  named.options.master =
      " LocalHost" + named.options.master.substr(named.options.master.find(':')) + "\n";
  named.options.interface = "lo";
  // Peers that want the same port take the next free ones.
  const Descriptor taken = listen_on(Address::numeric("127.0.0.1").value()).value();
  named.options.port = local_address(taken).port();
  for (const pid_t peer : named.spawn_group(3, expect_working)) named.await(peer);
}

#ifndef FERRULE_SANITIZED
std::size_t peak_resident_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::size_t>(usage.ru_maxrss) << 10;
}

TEST(Memory, StaysSmallAndNothingIsAllocatedPerSlice) {
  constexpr std::size_t bytes = 256 << 20;
  Cluster cluster;
  // A heartbeat allocates, so none may fall into a call.
  cluster.options.peer_timeout = 30min;
  cluster.options.master_timeout = cluster.options.call_timeout = 1h;
  for (int index = 0; index < 4; ++index) {
    cluster.spawn([&] {
      auto buffer = Buffer<std::uint8_t>::allocate(bytes).value();
      std::fill(buffer.begin(), buffer.end(), 1);
      const std::size_t before = peak_resident_bytes();
      Communicator comm = Communicator::join(cluster.options_for(index, 4)).value();
      const auto allocations_of = [&](bool restore) {
        const std::size_t start = allocations;
        comm.all_reduce(borrow_mut(buffer), Op::max, {.restore = restore}).wait().value();
        return allocations - start;
      };
      allocations_of(false);
      // Each of these sends 768 slices.
      EXPECT_LT(allocations_of(false), 64U);
      EXPECT_LT(peak_resident_bytes() - before, 32U << 20);
      EXPECT_EQ(comm.statistics().undo_bytes, 0U);

      allocations_of(true);
      EXPECT_LT(allocations_of(true), 64U);
      EXPECT_EQ(comm.statistics().undo_bytes, bytes);
      comm.barrier().wait().value();  // A peer that left would bring a new epoch into the count.
    });
  }
}

TEST(Memory, AResumableCallKeepsNoCopy) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    std::vector<float> data(32 << 20, 1);
    std::vector<float> residual(data.size(), 0);
    const std::size_t before = peak_resident_bytes();
    CallOptions options{OnPeerLoss::resume};
    comm.all_reduce(borrow_mut(data), Op::sum, options).wait().value();
    EXPECT_EQ(comm.statistics().undo_bytes, 0U);
    options.quantize = {Codec::int8, {}, borrow_mut(residual)};
    comm.all_reduce(borrow_mut(data), Op::sum, options).wait().value();
    EXPECT_LT(peak_resident_bytes() - before, 32U << 20);
    EXPECT_EQ(data.back(), 9);
  });
}

TEST(Memory, SmallCallsAllocateNothing) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.spawn_group(2, [](Communicator& comm) {
      std::array<int, 2> values{};
      // A heartbeat or a sample of the flows may fall into any one call.
      const auto is_mostly_free = [](const auto& call) {
        int free_calls = 0;
        for (int turn = 0; turn < 200; ++turn) {
          const std::size_t start = allocations;
          call().wait().value();
          free_calls += allocations == start ? 1 : 0;
        }
        return free_calls > 150;
      };
      EXPECT_TRUE(is_mostly_free([&] { return comm.all_reduce(borrow_mut(values), Op::max); }));
      EXPECT_TRUE(is_mostly_free([&] { return comm.broadcast(borrow_mut(values), 1); }));
      EXPECT_TRUE(is_mostly_free([&] { return comm.barrier(); }));
    });
  }
}

TEST(GoodGuest, KeepsItsMallocToItself) {
  const auto buffer = Buffer<float>::allocate(100).value();
  const auto library_of = [](const char* symbol) {
    Dl_info info{};
    return ::dladdr(::dlsym(RTLD_DEFAULT, symbol), &info) != 0 ? std::string(info.dli_fname) : "";
  };
  EXPECT_NE(library_of("malloc").find("libc."), std::string::npos);
  EXPECT_EQ(library_of("mi_malloc"), "");
  std::ifstream maps("/proc/self/maps");
  EXPECT_NE(std::string(std::istreambuf_iterator<char>(maps), {}).find("mimalloc"),
            std::string::npos);
}
#endif

TEST(GoodGuest, IsInertInAForkedChild) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.spawn_group(2, [&](Communicator& comm) {
      if (comm.rank() == 1) cluster.await_flag(0);
      Pending pending = comm.barrier();
      const pid_t child = comm.rank() == 0 ? ::fork() : -1;
      if (child == 0) {
        const bool inert = fails(std::move(pending).wait(), ErrorCode::closed) &&
                           fails(comm.admit_peers(), ErrorCode::closed, {"parent"});
        { const Communicator destroyed = std::move(comm); }
        ::_exit(inert ? 0 : 1);
      }
      int status = 0;
      if (child > 0) ::waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
      cluster.flags[0] = 1;
      EXPECT_EQ(std::move(pending).wait().value().epoch, 1U);
    });
  }
}

TEST(GoodGuest, AForkedChildDoesNotHideItsParentsDeath) {
  Cluster cluster;
  cluster.options.peer_timeout = 30min;
  cluster.options.master_timeout = cluster.options.call_timeout = 1h;
  const auto peers = cluster.spawn_group(2, [&](Communicator& comm) {
    run_large(comm);
    if (comm.rank() == 1) {
      cluster.await_flag(1);
      if (::fork() != 0) ::raise(SIGKILL);
      cluster.await_flag(0);
      ::_exit(0);
    }
    cluster.flags[1] = 1;
    EXPECT_TRUE(fails(comm.barrier({.timeout = 30s}).wait(), ErrorCode::peer_lost));
    cluster.flags[0] = 1;
  });
  cluster.await_death(peers[1]);
}

TEST(GoodGuest, AnInterruptEndsAWaitAndAborts) {
  Cluster cluster;
  cluster.options.interrupt = [&] { return cluster.flags[0] == ::getpid(); };
  cluster.spawn_group(2, [&](Communicator& comm) {
    if (comm.rank() == 1) return cluster.await_flag(1);
    Pending pending = comm.barrier();
    EXPECT_FALSE(pending.ready_within(120ms));
    cluster.flags[0] = ::getpid();
    EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::outcome_unknown, {"interrupted"}));
    cluster.flags[1] = 1;
  });
}

long count_wakeups() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nvcsw + usage.ru_nivcsw;
}

TEST(GoodGuest, IsSilentSetsNoHandlerAndSleepsWhenIdle) {
  Cluster cluster;
  cluster.options.transport = Transport::automatic;
  cluster.adjust = [](int, JoinOptions&) { testing::internal::CaptureStderr(); };
  cluster.spawn_group(2, [&](Communicator& comm) {
    run_large(comm);
    expect_working(comm);
    const long wakeups = count_wakeups();
    const std::clock_t cpu = std::clock();
    std::this_thread::sleep_for(500ms);  // The idle time that is measured.
    EXPECT_LT(count_wakeups() - wakeups, 50);
    EXPECT_LT(std::clock() - cpu, CLOCKS_PER_SEC / 10);
    struct sigaction action {};
    ::sigaction(SIGPIPE, nullptr, &action);
    EXPECT_EQ(action.sa_handler, SIG_DFL);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  });
}

}  // namespace
}  // namespace ferrule::test
