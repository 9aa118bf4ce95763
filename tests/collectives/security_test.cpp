

#include <filesystem>
#include <fstream>

#include "engine/net/acceptor.h"

#include "master/status/status.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

const std::string other_secret = "not the secret of this run";

/// What the other end sends before it hangs up.
std::string answer_to(const std::string& address, std::span<const std::byte> request) {
  const Descriptor socket = connect_blocking(address);
  ::send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL);
  std::string answer(4096, '\0');
  answer.resize(
      std::max<ssize_t>(::recv(socket.get(), answer.data(), answer.size(), MSG_WAITALL), 0));
  return answer;
}

TEST(Secret, EveryCollectiveWorksWithIt) {
  for (const Engine engine : {Engine::io_uring, Engine::epoll}) {
    for (const Transport transport : {Transport::tcp, Transport::automatic}) {
      Cluster cluster(with_secret);
      cluster.options.engine = engine;
      cluster.options.transport = transport;
      cluster.spawn_group(3, [&](Communicator& comm) {
        for (const Collective collective : all_collectives) {
          for (const std::size_t count : {3, 5'000, 300'001}) {
            Trial trial({.collective = collective, .count = count}, comm);
            EXPECT_EQ(trial.submit(comm).wait().value().epoch, 1U);
            EXPECT_TRUE(trial.has_result());
          }
        }
        EXPECT_EQ(comm.statistics().shared_memory_bytes > 0, transport == Transport::automatic);
        auto part = comm.split(comm.rank() % 2, 0).value();
        expect_working(part);
      });
    }
  }
}

TEST(Secret, DataGoesInTheClearOnlyIfBothEndsAllowIt) {
  for (const int allowing : {0, 1, 2}) {
    Cluster cluster(with_secret);
    const std::string marker(64, 'm');
    const Middlebox middlebox(cluster, 1, {.flag = 0, .watch_for = marker});
    cluster.adjust = [&, in_front = cluster.adjust](int index, JoinOptions& options) {
      in_front(index, options);
      options.encrypt = index >= allowing;
    };
    cluster.spawn_group(2, [&](Communicator& comm) {
      std::vector<std::uint8_t> data(1 << 20, comm.rank() == 0 ? 'm' : 0);
      EXPECT_EQ(comm.broadcast(borrow_mut(data), 0).wait().value().epoch, 1U);
      EXPECT_EQ(data, std::vector<std::uint8_t>(1 << 20, 'm'));
      EXPECT_EQ(cluster.flags[0] == 1, allowing == 2);
    });
  }
}

TEST(Secret, AWrongOrMissingOneIsRefusedAndTheRunGoesOn) {
  Cluster cluster(with_secret);
  const Descriptor port = reserve_port("127.0.0.1");
  cluster.adjust = [&](int index, JoinOptions& options) {
    if (index == 1) options.port = local_address(port).port();
  };
  cluster.spawn_group(2, [&](Communicator& comm) {
    for (int done = 0; done == 0;) {
      done = cluster.flags[1];
      EXPECT_EQ(comm.all_reduce(borrow_mut(&done, 1), Op::max).wait().value().epoch, 1U);
      EXPECT_EQ(comm.admit_peers().value(), 0U);
      cluster.flags[0] = 1;
    }
  });
  cluster.spawn([&] {
    cluster.await_flag(0);
    // A peer's port takes the same handshake as the master's, so `join` can knock at either.
    for (const std::string& door : {cluster.options.master, local_address(port).text()}) {
      JoinOptions stranger = cluster.options_for(2);
      stranger.master = door;
      stranger.secret = other_secret;
      const auto refused = Communicator::join(stranger);
      EXPECT_TRUE(fails(refused, ErrorCode::protocol, {"refused our secret"}));
      EXPECT_EQ(refused.error().message.find(other_secret), std::string::npos);
      stranger.secret.clear();
      EXPECT_TRUE(fails(Communicator::join(stranger), ErrorCode::protocol, {"FERRULE_SECRET"}));
      const std::string answer =
          answer_to(door, bytes_of(FrameHeader{.kind = FrameKind::master_hello}));
      constexpr std::size_t alert_bytes = 7;
      EXPECT_GE(answer.size(), alert_bytes);
      for (std::size_t at = 0; at < answer.size(); at += alert_bytes)
        EXPECT_EQ(answer.substr(at, 5), std::string("\x15\3\3\0\2", 5));
    }
    EXPECT_TRUE(fails(fetch_status(cluster.options.master), ErrorCode::protocol, {"secret"}));
    cluster.flags[1] = 1;
  });
}

TEST(Secret, APeerThatHasOneRefusesAMasterWithout) {
  Cluster cluster;
  cluster.options.secret = other_secret;
  cluster.spawn([&] {
    EXPECT_TRUE(
        fails(Communicator::join(cluster.options), ErrorCode::protocol, {"lacks the secret"}));
  });
}

TEST(Secret, StrangersCannotPushOutAHandshakeThatHasShownIt) {
  Cluster cluster(with_secret);
  cluster.spawn([&] {
    Connection member(connect_to(Address::numeric(cluster.options.master).value()).value());
    eventually([&] { return is_connected(member.socket()).value(); });
    member.secure(Secret::load(cluster.options.secret, {}).value(), Connection::Role::dials)
        .value();
    // A member far away: the master's answer is under way while the strangers come.
    member.shake_hands().value();
    std::vector<Descriptor> strangers(2 * max_silent_connections);
    for (Descriptor& stranger : strangers) stranger = connect_blocking(cluster.options.master);
    char byte = 0;
    EXPECT_EQ(::recv(strangers.front().get(), &byte, 1, 0), 0);

    eventually([&] { return member.shake_hands().value() == 0; });
    const FrameHeader hello{.kind = FrameKind::master_hello};
    member.write(bytes_of(hello));
    FrameHeader answer;
    eventually(
        [&] { return member.read(std::as_writable_bytes(std::span(&answer, 1))) != -EAGAIN; });
    EXPECT_EQ(answer.kind, FrameKind::master_hello);
  });
}

TEST(Secret, AnotherUserGetsNoSharedMemory) {
  if (::getuid() != 0) GTEST_SKIP() << "needs root, to become another user";
  Cluster cluster(with_secret);
  cluster.options.transport = Transport::automatic;
  cluster.adjust = [](int index, JoinOptions&) {
    if (index == 1) become_nobody();
  };
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_working(comm);
    EXPECT_EQ(comm.statistics().shared_memory_bytes, 0U);
  });
}

TEST(Secret, IsFoundAsPeopleSaveItAndNeverQuoted) {
  const std::string path = testing::TempDir() + "secret-" + std::to_string(::getpid());
  const auto in_file = [&](const std::string& content) {
    std::ofstream(path) << content;
    return find_secret({}, path + "\n");
  };
  for (const std::string& saved :
       {other_secret + "\n", " " + other_secret + "\r\n", "\xEF\xBB\xBF" + other_secret}) {
    EXPECT_EQ(in_file(saved).value(), other_secret);
  }
  EXPECT_TRUE(fails(in_file("\n"), ErrorCode::invalid_argument, {path, "fewer than 16"}));
  EXPECT_EQ(in_file("hunter2").error().message.find("hunter2"), std::string::npos);
  EXPECT_TRUE(fails(find_secret({}, "/dev/zero"), ErrorCode::invalid_argument, {"more than 4096"}));
  EXPECT_TRUE(fails(find_secret({}, "/"), ErrorCode::invalid_argument, {"directory"}));
  std::filesystem::remove(path);
  EXPECT_TRUE(fails(find_secret({}, path), ErrorCode::invalid_argument, {path, "No such file"}));
}

TEST(Secret, AMasterWithoutOneStaysOnLoopback) {
  EXPECT_TRUE(fails(Master::start({.listen = "0.0.0.0:0"}), ErrorCode::invalid_argument,
                    {"FERRULE_SECRET", "--insecure"}));
}

}  // namespace
}  // namespace ferrule::test
