// Bytes into everything that reads an open connection: the framing of a stream, the master's
// message stream, a bundle and the reader of the shared rings.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "collectives/runtime/link_target.h"
#include "engine/base/random.h"
#include "engine/net/acceptor.h"
#include "engine/stream/bundle.h"
#include "master/control/message_stream.h"
#include "tests/fuzz/messages.h"
#include "tests/fuzz/sockets.h"

namespace ferrule::fuzz {
namespace {

/// Differs from place to place, and costs the fuzzer no input.
std::span<const std::byte> filler(std::size_t size) {
  static const Bytes pattern = [] {
    Bytes bytes(max_slot_bytes);
    for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] = static_cast<std::byte>(at % 251);
    return bytes;
  }();
  return std::span(pattern).first(std::min(size, pattern.size()));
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
  ::shutdown(sockets.ours.get(), SHUT_WR);
  turn_until(reactor, [&] { return recorder.closed; });
  reactor.call([&] { stream.reset(); });

  std::size_t whole = 0;
  for (FrameHeader header; is_header(bytes, whole, header) && !header.lent &&
                           header.length <= max_placed_bytes &&
                           header.length <= bytes.size() - whole - sizeof(header);) {
    whole += sizeof(header) + header.length;
  }
  bytes.resize(whole);
  FERRULE_ASSERT(recorder.frames == bytes);
}

/// Whatever a link's stream is told of loans, it completes its placements in order, gives a payload
/// back at most once, and touches nothing that it has let go of.
void fuzz_loans(Input& input, Reactor& reactor) {
  struct Borrower final : StreamHandler {
    void on_frame(const FrameHeader& /*header*/, std::span<const std::byte> /*payload*/) override {}
    [[nodiscard]] bool ignores(const FrameHeader& header) const override { return header.tag == 1; }
    std::byte* place(const FrameHeader& header) override {
      return header.length > max_slot_bytes ? nullptr : places.emplace_back(header.length).data();
    }
    void on_placed(const FrameHeader& header) override {
      FERRULE_ASSERT(!places.empty() && places.front().size() == header.length);
      places.pop_front();
    }
    void on_sent(std::uint64_t token) override { FERRULE_ASSERT(payloads.erase(token) == 1); }
    void on_closed(const Error& /*cause*/) override { closed = true; }

    std::deque<Bytes> places;
    std::map<std::uint64_t, Bytes> payloads;
    bool closed = false;
  } borrower;
  constexpr std::size_t large = 64 * kib;
  SocketPair sockets;
  StreamPtr stream;
  reactor.call([&] {
    stream = make_tcp_stream(reactor, Connection(std::move(sockets.theirs)), borrower,
                             ZeroCopy::automatic);
  });
  for (std::uint64_t step = 0; step < 8 && !input.empty(); ++step) {
    FrameHeader header{.kind = FrameKind::slice, .length = large, .lent = input.flag()};
    if (input.flag())
      header = {.kind = FrameKind::loans, .call = input.number(), .digest = input.number()};
    if (input.rarely()) input.mutate(header);
    Bytes bytes;
    append(bytes, bytes_of(header));
    append(bytes, filler(std::min<std::size_t>(header.length, large) -
                         (header.length > 0 && input.rarely())));
    trickle(input, reactor, sockets.ours, bytes);
    reactor.call([&] {
      if (borrower.closed) return;
      if (input.flag()) {
        stream->send({.kind = FrameKind::slice, .length = large, .lent = true},
                     borrower.payloads.emplace(step, large).first->second.data(), step);
      }
      if (!input.rarely() || !stream->let_go()) return;
      borrower.places.clear();
      borrower.payloads.clear();
    });
  }
  reactor.call([&] { stream.reset(); });
}

/// The callbacks answer, and destroy the stream at a point that the fuzzer picks.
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
  std::unique_ptr<MessageStream> stream;
  std::size_t messages_left = input.below(8);
  bool greeted = input.flag();
  MessageStream::Callbacks callbacks{[&] { FERRULE_ASSERT(!std::exchange(greeted, true)); },
                                     [&](const Message& message) {
                                       FERRULE_ASSERT(greeted && !stream->clogged());
                                       stream->send(message);
                                       if (--messages_left == 0) stream.reset();
                                     },
                                     [&](const Error&) {
                                       FERRULE_ASSERT(stream != nullptr);
                                       stream.reset();
                                     }};
  if (greeted) callbacks.on_hello = nullptr;
  reactor.call([&] {
    stream =
        std::make_unique<MessageStream>(reactor, Connection(std::move(sockets.theirs)), callbacks);
  });
  trickle(input, reactor, sockets.ours, bytes);
  ::shutdown(sockets.ours.get(), SHUT_WR);
  turn_until(reactor, [&] { return stream == nullptr; });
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
    if (envelope.content == Envelope::Content::none) return stream.send(envelope, {}, nullptr);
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
  using namespace ferrule::fuzz;
  run_one_of({fuzz_framing, fuzz_loans, fuzz_channel, fuzz_bundle, fuzz_rings}, {data, size});
  return 0;
}
