// Bad options and bad masters.
#include <poll.h>

#include "collectives/api/settings.h"
#include "engine/net/frame.h"
#include "tests/support/cluster.h"

namespace ferrule::test {
namespace {

TEST(JoinErrors, BadOptionsAreNamed) {
  ::unsetenv("FERRULE_MASTER");
  const std::pair<JoinOptions, std::string_view> cases[] = {
      {{}, "FERRULE_MASTER"},
      {{.master = "localhost:99999"}, "0 to 65535"},
      {{.master = "localhost:0"}, "port 0"},
      {{.master = "http://localhost:48148"}, "HOST:PORT"},
      {{.master = "localhost", .min_peers = 0}, "min_peers"},
      {{.master = "localhost", .min_peers = 5000}, "4096"},
      {{.master = "localhost", .group = std::string(200, 'g')}, "`group`"},
      {{.master = "localhost", .name = "a\nb"}, "control character"},
      {{.master = "localhost", .join_timeout = -1s}, "not positive"},
      {{.master = "localhost", .peer_timeout = 1ms}, "peer_timeout"},
      {{.master = "localhost", .peer_timeout = 10s, .master_timeout = 15s}, "twice"},
      {{.master = "localhost", .peer_timeout = 10s, .call_timeout = 5s}, "call_timeout"},
      {{.master = "localhost", .interface = "nowhere0"}, "nowhere0"},
      {{.master = "localhost", .advertise = "a-name"}, "not an IP address"},
      {{.master = "localhost", .advertise = "0.0.0.0"}, "cannot dial"},
      {{.master = "localhost", .advertise = "[::]:48149"}, "cannot dial"},
      {{.master = "localhost", .advertise = "::ffff:0.0.0.0"}, "cannot dial"},
      {{.master = "localhost", .advertise = "127.0.0.1:0"}, "other than 0"},
      {{.master = "localhost", .backup = "127.0.0.2", .advertise_backup = "::"}, "_backup` is"},
      {{.master = "localhost", .backup = "0.0.0.0:48150"}, "`backup` is"},
      {{.master = "localhost", .reactors = 0}, "reactors"},
      {{.master = "localhost", .reactors = 2, .cores = {0}}, "cores"},
  };
  for (const auto& [options, words] : cases) {
    EXPECT_TRUE(fails(resolve_options(options), ErrorCode::invalid_argument, {words}));
  }
  EXPECT_TRUE(succeeds(
      resolve_options({.master = "localhost", .advertise = "127.0.0.1", .backup = "127.0.0.2:0"})));
  EXPECT_TRUE(succeeds(resolve_options(
      {.master = "localhost", .backup = "0.0.0.0:48150", .advertise_backup = "127.0.0.2"})));
}

TEST(JoinErrors, TheEnvironmentIsReadAsTypedOrRefusedByName) {
  ::setenv("FERRULE_MASTER", " [::1] \n", 1);
  ::setenv("FERRULE_ENGINE", "IO-Uring\n", 1);
  ::setenv("FERRULE_TRANSPORT", " TCP", 1);
  ::setenv("FERRULE_ALGO", "Ring\r\n", 1);
  const JoinOptions options = resolve_options({}).value();
  EXPECT_EQ(options.master, "[::1]:48148");
  EXPECT_EQ(options.engine, Engine::io_uring);
  EXPECT_EQ(options.transport, Transport::tcp);
  EXPECT_EQ(options.algorithm, Algorithm::ring);
  EXPECT_EQ(resolve_options({.engine = Engine::epoll}).value().engine, Engine::epoll);
  for (const char* name :
       {"FERRULE_ENGINE", "FERRULE_TRANSPORT", "FERRULE_ALGO", "FERRULE_DEBUG"}) {
    ::setenv(name, "fastest", 1);
    EXPECT_TRUE(fails(Communicator::join({}), ErrorCode::invalid_argument, {name, "fastest"}));
    ::unsetenv(name);
  }
  ::unsetenv("FERRULE_MASTER");
}

TEST(JoinErrors, AnAbsentMaster) {
  const Descriptor reserved = reserve_port("127.0.0.1");
  const std::string address = local_address(reserved).text();
  EXPECT_TRUE(fails(Communicator::join({.master = address, .connect_timeout = 500ms}),
                    ErrorCode::unreachable, {address, "refused"}));
}

TEST(JoinErrors, AMasterThatComesLateIsFound) {
  Cluster cluster;
  cluster.kill_master();
  cluster.adjust = [&](int, JoinOptions&) { ++cluster.flags[0]; };
  cluster.spawn_group(2, expect_working);
  cluster.await_flag(0, 2);
  cluster.start_master();
}

TEST(JoinErrors, AnotherServerOrAnotherVersion) {
  const FrameHeader newer{.version = 200};
  const struct {
    std::string reply;
    ErrorCode code;
    std::string_view words;
  } cases[] = {
      {"SSH-2.0-OpenSSH\r\n", ErrorCode::protocol, "does not speak"},
      {"HTTP/1.1 400 Bad Request\r\n\r\n", ErrorCode::protocol, "does not speak"},
      {{reinterpret_cast<const char*>(&newer), sizeof(newer)}, ErrorCode::protocol, "version 200"},
      {"", ErrorCode::unreachable, "no master answered"},
  };
  for (const auto& server : cases) {
    Cluster cluster;
    const Descriptor listener = listen_for_children();
    cluster.spawn_service([&] {
      for (pollfd ready{listener.get(), POLLIN, 0}; ::poll(&ready, 1, -1) > 0;) {
        ::send(::accept(listener.get(), nullptr, nullptr), server.reply.data(), server.reply.size(),
               MSG_NOSIGNAL);
      }
    });
    cluster.spawn([&] {
      const auto joined =
          Communicator::join({.master = local_address(listener).text(),
                              .connect_timeout = server.reply.empty() ? 300ms : 1h});
      EXPECT_TRUE(fails(joined, server.code, {server.words}));
    });
  }
}

TEST(JoinErrors, TooFewFounders) {
  Cluster cluster;
  cluster.options.join_timeout = 1s;
  cluster.spawn([&] {
    EXPECT_TRUE(
        fails(Communicator::join(cluster.options_for(0, 2)), ErrorCode::timeout, {"min_peers"}));
  });
}

TEST(BufferErrors, AnImpossibleSizeIsAnError) {
  EXPECT_TRUE(fails(Buffer<double>::allocate(SIZE_MAX / 2), ErrorCode::invalid_argument));
  EXPECT_TRUE(
      fails(Buffer<char>::allocate(std::size_t{1} << 60), ErrorCode::system, {"cannot allocate"}));
  EXPECT_THROW((void)Buffer<double>::allocate(SIZE_MAX).value(), Exception);
}

}  // namespace
}  // namespace ferrule::test
