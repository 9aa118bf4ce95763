#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <fstream>
#include <future>
#include <list>
#include <numeric>
#include <optional>

#include "engine/base/slot_pool.h"
#include "engine/loop/reactor.h"
#include "engine/net/acceptor.h"
#include "engine/net/dialer.h"
#include "engine/stream/stream.h"
#include "tests/support/cluster.h"

namespace ferrule::test {
namespace {

TEST(Endpoint, TakesWhatPeopleType) {
  const std::pair<std::string_view, std::string_view> good[] = {
      {"host", "host:7"},           {" Host.example:80\r\n", "Host.example:80"},
      {"127.0.0.1", "127.0.0.1:7"}, {"::1", "[::1]:7"},
      {"[::1]", "[::1]:7"},         {"[::1]:48148", "[::1]:48148"}};
  for (const auto& [typed, meant] : good)
    EXPECT_EQ(Endpoint::parse(typed, 7).value().text(), meant);
  for (const char* bad :
       {"", ":80", "host:", "host:x", "host:-1", "host:65536", "[::1", "[::1]80", "a b"}) {
    EXPECT_TRUE(fails(Endpoint::parse(bad, 7), ErrorCode::invalid_argument, {bad}));
  }
}

/// Runs the check in a forked child.
bool holds_in_child(const std::function<bool()>& check) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(check() ? 0 : 1);
  int status = -1;
  ::waitpid(child, &status, 0);
  return status == 0;
}

bool is_of_kind(int descriptor, mode_t kind) {
  struct stat status {};
  return ::fstat(descriptor, &status) == 0 && (status.st_mode & S_IFMT) == kind;
}

TEST(Fork, NoChildGetsASocketThatIsBeingOpenedOrClosed) {
  const Address address = Address::numeric("127.0.0.1:0").value();
  const int number = listen_on(address).value().get();
  const std::jthread churn([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_EQ(listen_on(address).value().get(), number);
  });
  for (int forks = 0; forks < 100; ++forks) {
    ASSERT_TRUE(holds_in_child([&] { return !is_of_kind(number, S_IFSOCK); }));
  }
}

TEST(Fork, AGrandchildKeepsWhatTheChildOpenedInASocketsPlace) {
  const Descriptor socket = listen_on(Address::numeric("127.0.0.1:0").value()).value();
  EXPECT_TRUE(holds_in_child([&] {
    ::dup2(::open("/", O_RDONLY), socket.get());
    return holds_in_child([&] { return is_of_kind(socket.get(), S_IFDIR); });
  }));
}

TEST(Guest, ServesTimersAlthoughEveryAnswerIsAlreadyThere) {
  const auto reactor = Reactor::start({}).value();
  int ends[2];
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
  const Descriptor near(ends[0]);
  const Descriptor far(ends[1]);
  std::atomic<Latch*> awaited{nullptr};
  std::optional<Watch> watch;
  std::optional<Timer> timer;
  std::atomic<int> fired_for_guest{0};
  const auto guest = std::this_thread::get_id();
  reactor->call([&] {
    watch.emplace(*reactor, near.get(), [&](unsigned) {
      char answer = 0;
      if (::recv(near.get(), &answer, 1, 0) == 1) awaited.load()->set();
    });
    timer.emplace(*reactor, [&] {
      fired_for_guest += std::this_thread::get_id() == guest ? 1 : 0;
      timer->fire_by(Clock::now() + 1us);
    });
    timer->fire_by(Clock::now());
  });
  std::list<Latch> latches;
  for (int call = 0; call < 200'000 && fired_for_guest < 100; ++call) {
    awaited = &latches.emplace_back();
    ::send(far.get(), "", 1, 0);
    reactor->drive(latches.back(), never);
    latches.back().wait_until(never);
  }
  reactor->call([&] {
    watch.reset();
    timer.reset();
  });
  EXPECT_GE(fired_for_guest, 100);
}

TEST(Socket, DoesNotConnectToItself) {
  if (::getuid() != 0) GTEST_SKIP() << "network namespaces need root";
  Cluster cluster;
  cluster.spawn([] {
    ASSERT_EQ(::unshare(CLONE_NEWNET), 0);
    ASSERT_EQ(std::system("ip link set lo up"), 0);
    std::ofstream("/proc/sys/net/ipv4/ip_local_port_range") << "48148 48148";
    EXPECT_TRUE(fails(connect_to(Address::numeric("127.0.0.1:48148").value()), ErrorCode::system,
                      {"refused"}));
  });
}

TEST(Dialer, DoesNotTakeARefusalForARelay) {
  const auto reactor = Reactor::start({}).value();
  std::optional<Acceptor> acceptor;
  std::optional<Dialer> dialer;
  std::promise<Result<Connection>> outcome;
  reactor->call([&] {
    acceptor.emplace(*reactor, listen_on(Address::numeric("127.0.0.1:0").value()).value(), nullptr,
                     [](Greeting) {});
    const FrameHeader corrupt{.magic = wire_magic ^ 1, .kind = FrameKind::relay};
    dialer.emplace(
        *reactor, Route{acceptor->address().text(), corrupt}, nullptr,
        [&](Result<Connection> connection) { outcome.set_value(std::move(connection)); });
  });
  EXPECT_TRUE(fails(outcome.get_future().get(), ErrorCode::unreachable, {"relay"}));
  reactor->call([&] {
    dialer.reset();
    acceptor.reset();
  });
}

TEST(Memory, LargeBlocksStartOnAHugePage) {
  const auto address_of = [](const Memory& memory) {
    return reinterpret_cast<std::uintptr_t>(memory.data());
  };
  EXPECT_EQ(address_of(Memory::allocate(3 * mib + 1).value()) % huge_page_bytes, 0U);
  EXPECT_EQ(address_of(Memory::allocate(5).value()) % 64, 0U);
}

TEST(SlotPool, HandsOutTheWarmestSlotAndDoesNotGrow) {
  Counter held;
  SlotPool pool(held);
  Slot first = pool.take(max_slot_bytes);
  Slot second = pool.take(max_slot_bytes - 1);
  const std::byte* warmest = first.get();
  EXPECT_GE(std::abs(second.get() - first.get()), static_cast<std::ptrdiff_t>(max_slot_bytes));
  second.reset();
  first.reset();
  for (int turn = 0; turn < 100; ++turn) EXPECT_EQ(pool.take(max_slot_bytes).get(), warmest);
  EXPECT_EQ(held.get(), huge_page_bytes);
}

class Backends : public testing::TestWithParam<Engine> {
 protected:
  std::unique_ptr<Reactor> reactor = Reactor::start({GetParam()}).value();
};

TEST_P(Backends, RunTimersInOrderAndNotOnceCancelled) {
  std::vector<int> fired;
  std::promise<void> last;
  std::list<Timer> timers;
  const TimePoint start = Clock::now();
  reactor->call([&] {
    for (const int delay_ms : {30, 10, 15, 20}) {
      const auto task = [&, delay_ms] {
        EXPECT_GE(Clock::now() - start, delay_ms * 1ms);
        fired.push_back(delay_ms);
        if (delay_ms == 30) last.set_value();
      };
      timers.emplace_back(*reactor, task).fire_by(start + delay_ms * 1ms);
      if (delay_ms == 15) timers.back().cancel();
    }
  });
  last.get_future().wait();
  reactor->call([&] { timers.clear(); });
  EXPECT_EQ(fired, (std::vector{10, 20, 30}));
}

TEST_P(Backends, KeepTheOrderOfPostsAndVisits) {
  std::vector<int> ran;
  std::vector<int> expected(20'000);
  std::iota(expected.begin(), expected.end(), 0);
  for (const int index : expected) {
    const auto task = [&ran, index] { ran.push_back(index); };
    index % 500 == 0 ? reactor->post(task) : reactor->visit(task);
  }
  reactor->call([] {});
  EXPECT_EQ(ran, expected);
}

TEST_P(Backends, FireATimerThatAGuestSetWhileTheThreadSlept) {
  std::promise<void> fired;
  std::optional<Timer> timer;
  reactor->visit(
      [&] { timer.emplace(*reactor, [&] { fired.set_value(); }).fire_by(Clock::now() + 5ms); });
  EXPECT_EQ(fired.get_future().wait_for(60s), std::future_status::ready);
  reactor->call([&] { timer.reset(); });
}

struct Closing final : StreamHandler {
  void on_frame(const FrameHeader&, std::span<const std::byte>) override {}
  std::byte* place(const FrameHeader&) override { return nullptr; }
  void on_placed(const FrameHeader&) override {}
  void on_sent(std::uint64_t) override {}
  void on_closed(const Error& error) override { cause.set_value(error); }
  std::promise<Error> cause;
};

struct Ends {
  Descriptor listener = listen_on(Address::numeric("127.0.0.1").value()).value();
  Descriptor far = connect_blocking(local_address(listener).text());
  Descriptor near{::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK)};
};

TEST_P(Backends, RaiseNoSigpipeFromARegisteredBuffer) {
  const Memory payload = Memory::allocate(2 * mib).value();
  Ends connection;
  Closing handler;
  StreamPtr stream;
  ::shutdown(connection.near.get(), SHUT_WR);
  reactor->call([&] {
    if (Offload* offload = reactor->offload()) offload->register_memory(payload.bytes());
    stream = make_tcp_stream(*reactor, Connection(std::move(connection.near)), handler);
    stream->send({.length = mib}, payload.data(), 0);
  });
  EXPECT_EQ(handler.cause.get_future().get().message, "Broken pipe");
  reactor->call([&] { stream.reset(); });
}

TEST_P(Backends, SendNothingThatIsWrittenAfterTheStreamWasClosed) {
  const Memory payload = Memory::allocate(16 * mib).value();
  std::fill_n(payload.data(), payload.size(), std::byte{1});
  Ends connection;
  Closing handler;
  StreamPtr stream;
  reactor->call([&] {
    stream = make_tcp_stream(*reactor, Connection(std::move(connection.near)), handler,
                             ZeroCopy::always);
    stream->send({.length = 16 * mib}, payload.data(), 0);
  });
  std::vector<char> got(1 << 16);
  ASSERT_EQ(::recv(connection.far.get(), got.data(), 4096, MSG_WAITALL), 4096);
  reactor->call([&] { stream.reset(); });
  std::fill_n(payload.data(), payload.size(), std::byte{2});
  for (ssize_t size = 0; (size = ::recv(connection.far.get(), got.data(), got.size(), 0)) > 0;) {
    ASSERT_EQ(std::count(got.begin(), got.begin() + size, 1), size);
  }
}

INSTANTIATE_TEST_SUITE_P(, Backends, testing::Values(Engine::io_uring, Engine::epoll),
                         [](const auto& entry) {
                           return entry.param == Engine::epoll ? "epoll" : "io_uring";
                         });

}  // namespace
}  // namespace ferrule::test
