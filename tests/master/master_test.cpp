#include <fstream>
#include <random>

#include "engine/loop/reactor.h"
#include "engine/net/acceptor.h"
#include "master/control/codec.h"
#include "master/control/master_line.h"
#include "master/status/status.h"
#include "master/status/views.h"
#include "tests/support/cluster.h"

namespace ferrule::test {
namespace {

Result<Message> decode_text(std::size_t type, const std::string& bytes) {
  return decode(type, std::as_bytes(std::span(bytes)));
}

Attach valid_attach() {
  return {.self = {.id = 5, .name = "a", .timeout_ms = 1000}, .rank_key = -3};
}

TEST(Codec, SkipsFieldsThatALaterVersionAdds) {
  const std::string field_99 = "\x9a\x06\x03new";
  const Message message = decode_text(0, encode(valid_attach()) + field_99).value();
  EXPECT_EQ(std::get<Attach>(message).rank_key, -3);
  EXPECT_EQ(std::get<Attach>(message).self.name, "a");
}

TEST(Codec, RefusesWhatIsCutShortOrPastALimit) {
  const std::string whole = encode(valid_attach());
  EXPECT_TRUE(fails(decode_text(0, whole.substr(0, 5)), ErrorCode::protocol));
  EXPECT_TRUE(fails(decode_text(200, whole), ErrorCode::protocol, {"unknown"}));
  Attach attach = valid_attach();
  attach.self.name = "\x1b[2J";
  EXPECT_TRUE(fails(decode_text(0, encode(attach)), ErrorCode::protocol, {"name"}));
  const Message crowded = Status{std::vector<StatusRow>(max_peers + 1)};
  EXPECT_TRUE(
      fails(decode_text(crowded.index(), encode(crowded)), ErrorCode::protocol, {"too long"}));
}

TEST(Master, NamesAPortInUseAndABadAddress) {
  const Master first = Master::start({.listen = "127.0.0.1:0"}).value();
  EXPECT_TRUE(fails(Master::start({.listen = first.address()}), ErrorCode::system,
                    {first.address(), "in use"}));
  EXPECT_TRUE(
      fails(Master::start({.listen = "localhost:http"}), ErrorCode::invalid_argument, {"port"}));
}

TEST(Master, TakesABarePort) {
  const Descriptor reserved = reserve_port("127.0.0.1");
  const Address address = local_address(reserved);
  const std::string port = " " + std::to_string(address.port()) + "\n";
  EXPECT_EQ(Master::start({.listen = port}).value().address(), address.text());
}

TEST(Address, KnowsIpv4InTheFormOfIpv6) {
  EXPECT_TRUE(Address::numeric("::ffff:127.0.0.1")->is_loopback());
  EXPECT_TRUE(Address::numeric("::ffff:0.0.0.0")->is_wildcard());
  EXPECT_EQ(Address::numeric("[::ffff:192.0.2.1]:7")->text(), "192.0.2.1:7");
}

/// A line that connects, on a reactor of its own.
class LineOwner {
 public:
  explicit LineOwner(const std::string& master, SecretPtr secret = nullptr) {
    const MasterLine::Callbacks callbacks{[this](const Address&) { opened = true; },
                                          [](const Message&) {},
                                          [this](const Error&) { closed = true; }};
    reactor_->call([&] {
      line_.emplace(*reactor_, *Endpoint::parse(master, 0), secret, 1min, callbacks).connect();
    });
  }
  ~LineOwner() {
    reactor_->call([this] { line_.reset(); });
  }

  void with_line(const std::function<void(MasterLine&)>& task) {
    reactor_->call([&] { task(*line_); });
  }

  std::atomic<bool> opened = false;
  std::atomic<bool> closed = false;

 private:
  std::unique_ptr<Reactor> reactor_ = Reactor::start({.engine = Engine::epoll}).value();
  std::optional<MasterLine> line_;
};

TEST(MasterLine, KnowsWhereItReachedTheMasterAndWhetherThatListensEverywhere) {
  const SecretPtr secret = Secret::load(with_secret.secret, {}).value();
  for (const auto& [listen, wildcard] :
       {std::pair{"127.0.0.1:0", "none"}, {"0.0.0.0:0", "0.0.0.0:0"}, {"[::]:0", "[::]:0"}}) {
    const Master master = Master::start({.listen = listen, .secret = with_secret.secret}).value();
    const std::string port = std::to_string(Address::numeric(master.address())->port());
    LineOwner client("127.0.0.1:" + port, secret);
    eventually([&] { return client.opened.load(); });
    client.with_line([&, expected = wildcard](MasterLine& line) {
      EXPECT_EQ(line.remote().text(), "127.0.0.1:" + port);
      const auto named = line.master_wildcard();
      EXPECT_EQ(named ? named->text() : "none", expected);
    });
  }
}

TEST(MasterLine, NamesItsObstacle) {
  const Descriptor silent = listen_for_children();
  const std::string port = std::to_string(local_address(silent).port());
  LineOwner waiting("0.0.0.0:" + port);
  waiting.with_line([&](MasterLine& line) {
    EXPECT_EQ(line.obstacle().message, "no master answered at 127.0.0.1:" + port);
  });

  const Descriptor reserved = reserve_port("127.0.0.1");
  LineOwner refused(local_address(reserved).text());
  eventually([&] { return refused.closed.load(); });
  refused.with_line([](MasterLine& line) {
    EXPECT_TRUE(line.obstacle().message.ends_with("refused"));
    line.connect();
    EXPECT_TRUE(line.obstacle().message.ends_with("refused"));
  });
}

std::size_t peak_memory_bytes(pid_t process) {
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  std::size_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

/// Reads frames up to the first message of that type, and returns its length.
std::size_t await_message(const Descriptor& socket, const Message& like) {
  for (FrameHeader header; ::recv(socket.get(), &header, sizeof(header), MSG_WAITALL) > 0;) {
    std::string payload(header.length, 0);
    if (!payload.empty()) ::recv(socket.get(), payload.data(), payload.size(), MSG_WAITALL);
    if (header.kind == FrameKind::message && header.tag == like.index()) return payload.size();
  }
  ADD_FAILURE() << "the master closed the connection";
  return 0;
}

TEST(Master, HoldsOneCopyOfAVerdictForAllItsPeers) {
  constexpr std::size_t peers = 400;
  const Cluster cluster;
  std::vector<Descriptor> sockets;
  std::size_t before = 0;
  for (PeerId id = 1; id <= peers; ++id) {
    if (id == peers) before = peak_memory_bytes(cluster.master());
    const std::string name(max_name_bytes, 'n');
    const std::string attach = encode(Attach{
        .self = {.id = id, .name = name, .site = name, .timeout_ms = 60'000}, .min_peers = peers});
    FrameHeader frames[] = {{.kind = FrameKind::master_hello}, {.kind = FrameKind::message}};
    frames[1].length = attach.size();
    const std::string bytes = std::string(reinterpret_cast<char*>(frames), sizeof(frames)) + attach;
    const Descriptor& socket = sockets.emplace_back(connect_blocking(cluster.options.master));
    ::send(socket.get(), bytes.data(), bytes.size(), 0);
    if (id < peers) await_message(socket, HeartbeatReply{});
  }
  std::size_t sent = 0;
  for (const Descriptor& socket : sockets) sent += await_message(socket, Verdict{});
  EXPECT_LT(peak_memory_bytes(cluster.master()), before + sent / 2);
}

bool is_closed_by_far_end(const Descriptor& socket) {
  char bytes[256];
  ssize_t got = 0;
  while ((got = ::recv(socket.get(), bytes, sizeof(bytes), MSG_DONTWAIT)) > 0) {
  }
  return got == 0 || errno != EAGAIN;
}

TEST(Master, TellsAnotherVersionItsOwn) {
  const Master master = Master::start({.listen = "127.0.0.1:0"}).value();
  const Descriptor socket = connect_blocking(master.address());
  FrameHeader header{.version = wire_version + 1, .kind = FrameKind::master_hello};
  ::send(socket.get(), &header, sizeof(header), 0);
  ASSERT_EQ(::recv(socket.get(), &header, sizeof(header), MSG_WAITALL), 32);
  EXPECT_EQ(header.version, wire_version);
  eventually([&] { return is_closed_by_far_end(socket); });
}

TEST(Master, RefusesAnOversizedMessageByItsHeader) {
  const Master master = Master::start({.listen = "127.0.0.1:0"}).value();
  const Descriptor socket = connect_blocking(master.address());
  const FrameHeader frames[] = {{.kind = FrameKind::master_hello},
                                {.kind = FrameKind::message, .length = max_message_bytes + 1}};
  ::send(socket.get(), frames, sizeof(frames), 0);
  char reply[64];
  // Our own timeout is shorter than the one after which a silent client goes anyway.
  const timeval patience{8, 0};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  EXPECT_EQ(::recv(socket.get(), reply, sizeof(reply), MSG_WAITALL), 32);
  EXPECT_TRUE(is_closed_by_far_end(socket));
}

TEST(Strangers, DisturbNeitherTheMasterNorAPeer) {
  Cluster cluster;
  const Descriptor peer_port = reserve_port("127.0.0.1");
  cluster.adjust = [&](int index, JoinOptions& options) {
    if (index == 1) options.port = local_address(peer_port).port();
  };
  cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[0];
    for (int stop = 0; stop == 0;) {
      stop = cluster.flags[1];
      EXPECT_EQ(comm.all_reduce(borrow_mut(&stop, 1), Op::max).wait().value().epoch, 1U);
    }
    // With the strangers still connected, there is room for a newcomer.
    grow_to(comm, 3);
  });
  cluster.await_flag(0, 2);

  std::mt19937 random(1);
  std::vector<Descriptor> silent;
  for (const std::string& address : {cluster.options.master, local_address(peer_port).text()}) {
    const std::size_t oldest = silent.size();
    for (std::size_t index = 0; index < 2 * max_silent_connections; ++index) {
      silent.push_back(connect_blocking(address));
      std::array<FrameHeader, 3> noise{
          {{.kind = index % 2 == 0 ? FrameKind::master_hello : FrameKind::peer_hello,
            .call = random()},
           {.kind = FrameKind::message,
            .length = 32,
            .tag = static_cast<std::uint32_t>(random() % 12)},
           {.call = random(), .digest = random()}}};
      const std::size_t skipped = index % 5 == 0 ? 1 : 0;
      ::send(connect_blocking(address).get(), reinterpret_cast<char*>(&noise) + skipped,
             random() % sizeof(noise) + 1 - skipped, MSG_NOSIGNAL);
    }
    eventually([&] { return is_closed_by_far_end(silent[oldest]); });
  }
  cluster.flags[1] = 1;
  cluster.await(cluster.spawn(
      [&] { EXPECT_EQ(Communicator::join(cluster.options_for(2)).value().rank(), 2); }));
}

TEST(Status, ShowsMembersThoseWhoWaitAndThoseWhoAreGone) {
  Cluster cluster;
  cluster.options.site = "<rack 7>";
  const auto peers = cluster.spawn_group(2, [&](Communicator& comm) {
    ++cluster.flags[0];
    cluster.await_flag(1);
    comm.barrier(retry).wait().value();
    cluster.await_flag(2);
  });
  cluster.await_flag(0, 2);
  cluster.kill(peers[1]);
  cluster.flags[1] = 1;
  const pid_t waiting = cluster.spawn([&] { (void)Communicator::join(cluster.options_for(2)); });
  cluster.await(cluster.spawn([&] {
    Status status;
    eventually([&] {
      status = fetch_status(cluster.options.master).value();
      return status.peers.size() == 2 && status.departures.size() == 1;
    });
    EXPECT_EQ(status.peers[0].name + status.peers[0].site + status.peers[0].state,
              "peer-0<rack 7>member");
    EXPECT_EQ(status.peers[1].name + status.peers[1].state, "peer-2waiting");
    EXPECT_EQ(status.departures[0].name, "peer-1");
    EXPECT_NE(status_table(status).find("its connection to the master ended"), std::string::npos);
  }));
  cluster.kill(waiting);
  cluster.flags[2] = 1;
}

}  // namespace
}  // namespace ferrule::test
