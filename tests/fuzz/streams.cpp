// Bytes into everything that reads a socket or a shared ring, on real reactors: the framing of a
// stream, the master's channel, a peer's port, a bundle and the reader of the rings. All sockets
// are this process's own.
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "collectives/link_target.h"
#include "collectives/port.h"
#include "engine/bundle.h"
#include "engine/random.h"
#include "engine/reactor.h"
#include "master/channel.h"
#include "tests/fuzz/messages.h"

namespace ferrule::fuzz {
namespace {

using Bytes = std::vector<std::byte>;

constexpr std::size_t max_placed_bytes = 100 * kib;

/// Each call lets the loop turn once. One that never ends is a hang, which libFuzzer reports.
template <class Condition>
void turn_until(Reactor& reactor, const Condition& condition) {
  bool met = false;
  while (!met) reactor.call([&] { met = condition(); });
}

void append(Bytes& bytes, std::span<const std::byte> more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

/// Differs from place to place, and costs the fuzzer no input.
std::span<const std::byte> filler(std::size_t size) {
  static const Bytes pattern = [] {
    Bytes bytes(max_slot_bytes);
    for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] = static_cast<std::byte>(at % 251);
    return bytes;
  }();
  return std::span(pattern).first(std::min(size, pattern.size()));
}

void damage(Input& input, Bytes& bytes) {
  if (!input.rarely() || bytes.empty()) return;
  const std::size_t at = input.below(bytes.size());
  input.flag() ? bytes.resize(at) : void(bytes[at] = static_cast<std::byte>(input.raw(1)));
}

bool is_header(const Bytes& bytes, std::size_t at, FrameHeader& header) {
  if (bytes.size() - at < sizeof(header)) return false;
  std::memcpy(&header, &bytes[at], sizeof(header));
  return header.magic == wire_magic && header.version == wire_version;
}

/// Keeps the frames that it is given, as they were sent.
struct Recorder final : StreamHandler {
  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override {
    FERRULE_ASSERT(!closed && payload.size() == header.length);
    if (first_payload == nullptr) first_payload = payload.data();
    FERRULE_ASSERT(reach == 0 || (payload.data() >= first_payload &&
                                  payload.data() + payload.size() <= first_payload + reach));
    append(frames, bytes_of(header));
    append(frames, payload.first(std::min(payload.size(), kept_bytes)));
  }
  std::byte* place(const FrameHeader& header) override {
    if (header.length > max_placed_bytes) return nullptr;
    placed = Bytes(header.length);
    return placed.data();
  }
  void on_placed(const FrameHeader& header) override {
    on_frame(header, std::exchange(placed, {}));
  }
  void on_sent(std::uint64_t /*token*/) override {}
  void on_closed(const Error& /*cause*/) override { FERRULE_ASSERT(!std::exchange(closed, true)); }

  std::size_t kept_bytes = SIZE_MAX;  ///< Of each payload.
  std::size_t reach = 0;              ///< If set, all payloads lie this near to the first.
  const std::byte* first_payload = nullptr;
  Bytes frames;
  Bytes placed;
  bool closed = false;
};

struct SocketPair {
  SocketPair() {
    int ends[2];
    FERRULE_ASSERT(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    ours = Descriptor(ends[0]);
    theirs = Descriptor(ends[1]);
  }

  Descriptor ours;
  Descriptor theirs;
};

bool has_been_read(const Descriptor& socket) {
  int unread = 0;
  return ::ioctl(socket.get(), TIOCOUTQ, &unread) != 0 || unread == 0;
}

/// Sends in pieces, each once the one before has been read, and then ends the connection.
void trickle(Input& input, Reactor& reactor, const Descriptor& socket,
             std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::size_t piece = input.number();
    const ssize_t sent =
        ::send(socket.get(), bytes.data(),
               piece == 0 ? bytes.size() : std::min(piece, bytes.size()), MSG_NOSIGNAL);
    if (sent < 0) break;
    bytes = bytes.subspan(static_cast<std::size_t>(sent));
    turn_until(reactor, [&] { return has_been_read(socket); });
  }
  ::shutdown(socket.get(), SHUT_WR);
}

/// However the bytes are cut, exactly the whole frames before the first bad one come out.
void fuzz_framing(Input& input, Reactor& reactor) {
  Bytes bytes;
  for (std::size_t frames = input.below(6); frames > 0; --frames) {
    FrameHeader header = input.header();
    header.acknowledge_now = input.rarely();
    if (input.flag()) header.length = input.number();
    append(bytes, bytes_of(header));
    append(bytes, filler(std::min<std::size_t>(header.length, max_placed_bytes)));
  }
  damage(input, bytes);
  SocketPair sockets;
  Recorder recorder;
  StreamPtr stream;
  reactor.call(
      [&] { stream = make_tcp_stream(reactor, Connection(std::move(sockets.theirs)), recorder); });
  trickle(input, reactor, sockets.ours, bytes);
  turn_until(reactor, [&] { return recorder.closed; });
  reactor.call([&] { stream.reset(); });

  std::size_t whole = 0;
  for (FrameHeader header; is_header(bytes, whole, header) && header.length <= max_placed_bytes &&
                           header.length <= bytes.size() - whole - sizeof(header);) {
    whole += sizeof(header) + header.length;
  }
  bytes.resize(whole);
  FERRULE_ASSERT(recorder.frames == bytes);
}

/// The callbacks answer, and destroy the channel at a point that the fuzzer picks.
void fuzz_channel(Input& input, Reactor& reactor) {
  Bytes bytes;
  if (!input.rarely()) append(bytes, bytes_of(FrameHeader{.kind = FrameKind::master_hello}));
  for (std::size_t frames = input.below(6); frames > 0; --frames) {
    const Message message = as_received(input, any_message(input))
                                .value_or(Dismissal{std::string(input.below(64) * kib, 'x')});
    const std::string payload = encode(message);
    FrameHeader header{.kind = FrameKind::message,
                       .tag = static_cast<std::uint32_t>(message.index())};
    header.length = payload.size();
    if (input.rarely()) input.mutate(header);
    append(bytes, bytes_of(header));
    append(bytes, std::as_bytes(std::span(payload)));
  }
  damage(input, bytes);
  SocketPair sockets;
  std::unique_ptr<Channel> channel;
  std::size_t messages_left = input.below(8);
  bool greeted = input.flag();
  Channel::Callbacks callbacks{[&] { FERRULE_ASSERT(!std::exchange(greeted, true)); },
                               [&](const Message& message) {
                                 FERRULE_ASSERT(greeted && !channel->clogged());
                                 channel->send(message);
                                 if (--messages_left == 0) channel.reset();
                               },
                               [&](const Error&) {
                                 FERRULE_ASSERT(channel != nullptr);
                                 channel.reset();
                               }};
  if (greeted) callbacks.on_hello = nullptr;
  reactor.call([&] {
    channel = std::make_unique<Channel>(reactor, Connection(std::move(sockets.theirs)), callbacks);
  });
  trickle(input, reactor, sockets.ours, bytes);
  turn_until(reactor, [&] { return channel == nullptr; });
}

void send_with(const Descriptor& socket, std::span<const std::byte> bytes,
               const std::vector<int>& descriptors) {
  iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(4 * sizeof(int))] = {};
  const std::size_t size = descriptors.size() * sizeof(int);
  const msghdr message{nullptr, 0, &part, 1, control, CMSG_SPACE(size), 0};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  *rights = {CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), descriptors.data(), size);
  ::sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

/// Whether every other holder of the connection has closed it.
bool has_hung_up(const Descriptor& socket) {
  pollfd state{socket.get(), 0, 0};
  return ::poll(&state, 1, 0) == 1;
}

/// Only the hello of another member becomes a link, and no descriptor that came with one is kept.
void fuzz_port(Input& input, Reactor& reactor) {
  constexpr std::uint32_t lanes = 2;
  Member self = member_with(random_id());
  const auto epoch = std::make_shared<const Epoch>(
      Epoch{.id = 5, .parent = 4, .members = {member_with(1), self, member_with(2)}});
  FrameHeader hello{.kind = FrameKind::peer_hello, .call = epoch->id, .digest = self.id};
  for (std::size_t changes = input.below(3); changes > 0; --changes) input.mutate(hello);
  hello = with_check(hello);
  Bytes bytes;
  append(bytes, bytes_of(hello));
  append(bytes, input.bytes(input.below(4)));
  damage(input, bytes);
  const bool is_members = is_header(bytes, 0, hello) && hello.kind == FrameKind::peer_hello &&
                          is_intact(hello) && hello.length == 0 && hello.call == epoch->id &&
                          hello.digest == self.id && HelloTerms::of(hello).lane < lanes &&
                          (hello.tag == 0 || hello.tag == 2);

  std::optional<Port> port;
  int links = 0;
  const bool comes_early = input.flag();
  reactor.call([&] {
    port.emplace(reactor, nullptr, [&](Greeting greeting) {
      ++links;
      Recorder unused;
      // A socket in place of sealed memory.
      FERRULE_ASSERT(
          !accept_shared_stream(reactor, greeting.connection.release(), greeting.attached, unused));
    });
    FERRULE_ASSERT(port->open({.port = 0}, *Address::numeric("127.0.0.1"), self).has_value());
    if (!comes_early) port->begin_epoch(epoch, lanes);
  });
  const Descriptor socket = connect_to(local_address_of(self.id)).value();
  SocketPair attached;
  std::span<const std::byte> rest = bytes;
  for (std::size_t parts = input.below(3); parts > 0 && !rest.empty(); --parts) {
    const auto part = rest.first(1 + input.below(rest.size()));
    send_with(socket, part, std::vector(1 + input.below(4), attached.theirs.get()));
    rest = rest.subspan(part.size());
  }
  attached.theirs = Descriptor();
  ::send(socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  ::shutdown(socket.get(), SHUT_WR);

  if (comes_early) {
    // A second connection is taken after the first, so its end shows that the first has been read.
    const Descriptor second = connect_to(local_address_of(self.id)).value();
    ::shutdown(second.get(), SHUT_WR);
    turn_until(reactor, [&] { return has_hung_up(second); });
    reactor.call([&] { port->begin_epoch(epoch, lanes); });
  }
  // A hello for another epoch is kept until the next one begins.
  turn_until(reactor, [&] {
    port->begin_epoch(epoch, lanes);
    return has_hung_up(socket);
  });
  turn_until(reactor, [&] { return has_hung_up(attached.ours); });
  reactor.call([&] { port.reset(); });
  FERRULE_ASSERT(links == (is_members ? 1 : 0));
}

/// Checks the frames that come out of a bundle. Each has its envelope's number in `digest`, and its
/// content in `wave`.
struct Tally final : StreamHandler {
  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override {
    FERRULE_ASSERT(!closed && std::ranges::equal(payload, filler(header.length)));
    FERRULE_ASSERT(static_cast<Envelope::Content>(header.wave) == Envelope::Content::bulk
                       ? bulk.insert(header.digest).second
                       : std::exchange(next_ordered, header.digest + 1) <= header.digest);
  }
  std::byte* place(const FrameHeader& /*header*/) override { std::abort(); }
  void on_placed(const FrameHeader& /*header*/) override { std::abort(); }
  void on_sent(std::uint64_t token) override { FERRULE_ASSERT(lent.erase(token) == 1); }
  void on_closed(const Error& /*cause*/) override { FERRULE_ASSERT(!std::exchange(closed, true)); }

  std::uint64_t next_ordered = 0;
  std::set<std::uint64_t> bulk;
  std::set<std::uint64_t> lent;
  bool closed = false;
};

/// The far end of one of a bundle's streams. It keeps none of the bundle's rules.
struct Forger final : BundledStream::Owner {
  Forger(Reactor& reactor, Descriptor end, SlotPool& slots)
      : socket(::dup(end.get())), stream(reactor, Connection(std::move(end)), slots, true, *this) {}

  void on_envelope(const Envelope& /*envelope*/, const FrameHeader& /*header*/,
                   std::span<const std::byte> /*payload*/) override {}
  void on_written(std::uint64_t /*number*/) override {}
  void on_lost(BundledStream& /*stream*/, const Error& /*cause*/) override { lost = true; }

  void forge(Input& input) {
    const Envelope envelope{static_cast<Envelope::Content>(input.below(4)), input.number(),
                            static_cast<std::uint32_t>(input.number()),
                            static_cast<std::uint8_t>(input.number()), input.flag()};
    FrameHeader header{.kind = input.flag() ? FrameKind::delivered : FrameKind::slice,
                       .call = input.number(),
                       .digest = envelope.number,
                       .wave = static_cast<std::uint32_t>(envelope.content)};
    if (envelope.content == Envelope::Content::none) return stream.send(envelope);
    header.length = std::min<std::uint64_t>(input.number(), max_placed_bytes);
    stream.send(envelope, header, filler(header.length).data());
  }

  [[nodiscard]] bool drained() const {
    return lost || (stream.backlog_bytes() == 0 && has_been_read(socket));
  }

  Descriptor socket;
  BundledStream stream;
  bool lost = false;
};

/// Whatever the envelopes say, a frame comes out whole, once and in its order, and a payload is
/// given back at most once.
void fuzz_bundle(Input& input, Reactor& reactor) {
  static SlotPool& slots = *new SlotPool(*new Counter());
  Tally tally;
  StreamPtr bundle;
  std::deque<Forger> forgers;
  reactor.call([&] {
    SocketPair first;
    SocketPair second;
    auto* made = new Bundle(reactor, slots, {.checksums = true, .has_backup = true},
                            Connection(std::move(first.theirs)), Path::primary, tally);
    bundle.reset(made);
    made->add(Connection(std::move(second.theirs)), input.flag() ? Path::primary : Path::backup);
    forgers.emplace_back(reactor, std::move(first.ours), slots);
    forgers.emplace_back(reactor, std::move(second.ours), slots);
  });
  for (std::uint64_t step = 0; !input.empty(); ++step) {
    Forger& forger = forgers[input.below(forgers.size())];
    reactor.call([&] {
      if (input.flag()) {
        FrameHeader header{.kind = FrameKind::slice};
        header.length = input.flag() ? max_placed_bytes : input.below(64);
        if (!bundle->send(header, filler(header.length).data(), step)) tally.lent.insert(step);
      }
      if (input.rarely()) {
        FrameHeader stray{.kind = FrameKind::envelope};
        input.mutate(stray);
        ::send(forger.socket.get(), &stray, 1 + input.below(sizeof(stray)), MSG_NOSIGNAL);
      }
      if (!forger.lost) forger.forge(input);
    });
    if (input.flag()) turn_until(reactor, [&] { return forger.drained(); });
  }
  reactor.call([&] {
    bundle.reset();
    forgers.clear();
  });
}

/// A real writer and reader, and a third party that writes anywhere in their memory.
void fuzz_rings(Input& input, Reactor& reactor) {
  const Address address = local_address_of(random_id());
  Recorder writing_end;
  Recorder reading_end;
  reading_end.kept_bytes = 64;
  StreamPtr writer;
  StreamPtr reader;
  std::optional<Acceptor> acceptor;
  std::span<std::byte> memory;
  Bytes sent;
  std::size_t surely_sent = 0;
  std::size_t payload_bytes = 0;
  const auto send = [&](const FrameHeader& header) {
    const auto payload = filler(header.length);
    append(sent, bytes_of(header));
    append(sent, payload.first(std::min(payload.size(), reading_end.kept_bytes)));
    payload_bytes += payload.size();
    writer->send(header, payload.data(), 0);
    if (writer->backlog_bytes() == 0) surely_sent = sent.size();
  };
  reactor.call([&] {
    acceptor.emplace(reactor, listen_on(address).value(), nullptr, [&](Greeting greeting) {
      struct stat file {};
      FERRULE_ASSERT(::fstat(greeting.attached.get(), &file) == 0);
      const auto size = static_cast<std::size_t>(file.st_size);
      void* mapped = ::mmap(nullptr, size, PROT_WRITE, MAP_SHARED, greeting.attached.get(), 0);
      memory = {static_cast<std::byte*>(mapped), size};
      reading_end.reach = size / 2;
      reader = accept_shared_stream(reactor, greeting.connection.release(), greeting.attached,
                                    reading_end)
                   .value();
    });
    writer = dial_shared_stream(reactor, connect_to(address).value(), {}, writing_end).value();
    send({});
  });
  turn_until(reactor, [&] { return !reading_end.frames.empty(); });

  bool scribbled = false;
  for (int batches = 0; batches < 8 && !input.empty(); ++batches) {
    reactor.call([&] {
      for (std::size_t frames = input.below(6); frames > 0; --frames) {
        FrameHeader header = input.header();
        header.length = input.rarely() ? max_slot_bytes : filler(header.length).size();
        send(header);
      }
      for (std::size_t words = input.below(3); words > 0; --words, scribbled = true) {
        // The positions lie at the start of each half, and frames on cache lines behind them.
        const std::size_t bases[] = {0, memory.size() / 2, payload_bytes / 64 * 64};
        const std::size_t base = bases[input.below(std::size(bases))];
        const std::size_t line = input.below(16);
        const std::size_t at = (base + 64 * line + 4 * input.below(2)) % memory.size();
        const std::uint64_t value = input.number();
        std::memcpy(&memory[at], &value, input.flag() ? 8 : 4);
      }
    });
  }
  reactor.call([&] { writer.reset(); });
  turn_until(reactor, [&] { return reading_end.closed; });
  reactor.call([&] {
    reader.reset();
    acceptor.reset();
  });
  ::munmap(memory.data(), memory.size());
  if (scribbled) return;
  FERRULE_ASSERT(reading_end.frames.size() >= surely_sent);
  sent.resize(reading_end.frames.size());
  FERRULE_ASSERT(reading_end.frames == sent);
}

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace ferrule;
  static const std::array reactors{Reactor::start({Engine::epoll}).value(),
                                   Reactor::start({Engine::automatic}).value()};
  constexpr std::array parts{fuzz::fuzz_framing, fuzz::fuzz_channel, fuzz::fuzz_port,
                             fuzz::fuzz_bundle, fuzz::fuzz_rings};
  fuzz::Input input(data, size);
  const std::size_t choice = input.below(parts.size() * reactors.size());
  parts[choice % parts.size()](input, *reactors[choice / parts.size()]);
  return 0;
}
