// Bytes into a connection before it becomes a link: the hello, the request for a relay and the TLS
// handshake.
#include "collectives/runtime/link_target.h"
#include "collectives/runtime/peer_listener.h"
#include "engine/base/random.h"
#include "tests/fuzz/messages.h"
#include "tests/fuzz/sockets.h"

namespace ferrule::fuzz {
namespace {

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
bool is_fully_closed(const Descriptor& socket) {
  pollfd state{socket.get(), 0, 0};
  return ::poll(&state, 1, 0) == 1;
}

/// Appends what has arrived, and tells whether more can follow.
bool drain(const Descriptor& socket, Bytes& bytes) {
  std::array<std::byte, 4096> part;
  ssize_t size = 0;
  while ((size = ::recv(socket.get(), part.data(), part.size(), MSG_DONTWAIT)) > 0)
    append(bytes, std::span(part).first(size));
  return size < 0 && errno == EAGAIN;
}

/// A field of the hello may change before the check is made, and a byte after it.
Bytes spoilt(Input& input, FrameHeader hello) {
  for (std::size_t changes = input.below(3); changes > 0; --changes) input.mutate(hello);
  Bytes bytes;
  append(bytes, bytes_of(with_check(hello)));
  if (input.below(4) == 3) bytes[input.below(bytes.size())] ^= std::byte{1} << input.below(8);
  append(bytes, input.bytes(input.below(4)));
  damage(input, bytes);
  return bytes;
}

/// The hello that the bytes begin with, if it is sound and meant for the same epoch and member.
std::optional<FrameHeader> hello_like(const FrameHeader& model, const Bytes& bytes) {
  FrameHeader hello;
  const bool alike = is_header(bytes, 0, hello) && is_intact(hello) && hello.length == 0 &&
                     hello.kind == model.kind && hello.call == model.call &&
                     hello.digest == model.digest;
  return alike ? std::optional(hello) : std::nullopt;
}

/// Only the hello of another member becomes a link, and no descriptor that came with one is kept.
void fuzz_hello(Input& input, Reactor& reactor) {
  constexpr std::uint32_t channels = 2;
  Member self = member_with(random_id());
  const auto epoch = std::make_shared<const Epoch>(
      Epoch{.id = 5, .parent = 4, .members = {member_with(1), self, member_with(2)}});
  const FrameHeader model{.kind = FrameKind::peer_hello, .call = epoch->id, .digest = self.id};
  const Bytes bytes = spoilt(input, model);
  const auto hello = hello_like(model, bytes);
  const bool is_members =
      hello && HelloTerms::of(*hello).channel < channels && (hello->tag == 0 || hello->tag == 2);

  std::optional<PeerListener> peer_listener;
  int links = 0;
  const bool comes_early = input.flag();
  reactor.call([&] {
    peer_listener.emplace(reactor, nullptr, [&](Greeting greeting) {
      links += greeting.hello.kind == FrameKind::peer_hello ? 1 : 0;
      Recorder unused;
      // A socket in place of sealed memory.
      FERRULE_ASSERT(
          !accept_shared_stream(reactor, greeting.connection.release(), greeting.attached, unused));
    });
    FERRULE_ASSERT(
        peer_listener->open({.port = 0}, *Address::numeric("127.0.0.1"), {}, self).has_value());
    if (!comes_early) peer_listener->begin_epoch(epoch, channels);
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
    turn_until(reactor, [&] { return is_fully_closed(second); });
    reactor.call([&] { peer_listener->begin_epoch(epoch, channels); });
  }
  // A hello for another epoch is kept until the next one begins.
  turn_until(reactor, [&] {
    peer_listener->begin_epoch(epoch, channels);
    return is_fully_closed(socket);
  });
  turn_until(reactor, [&] { return is_fully_closed(attached.ours); });
  reactor.call([&] { peer_listener.reset(); });
  FERRULE_ASSERT(links == (is_members ? 1 : 0));
}

/// Only a sound request makes the listener dial, and then the bytes pass unchanged each way.
void fuzz_relay(Input& input, Reactor& reactor) {
  const Descriptor listener = listen_on(*Address::numeric("127.0.0.1")).value();
  const auto accept = [&] { return Descriptor(::accept(listener.get(), nullptr, nullptr)); };
  Member self = member_with(random_id());
  Member sought = member_with(2);
  sought.address = local_address(listener).text();
  const auto epoch = std::make_shared<const Epoch>(
      Epoch{.id = 5, .parent = 4, .members = {member_with(1), self, sought}});
  const FrameHeader model{.kind = FrameKind::relay, .call = epoch->id, .digest = self.id, .tag = 2};
  const Bytes bytes = spoilt(input, model);
  const auto request = hello_like(model, bytes);

  std::optional<PeerListener> peer_listener;
  reactor.call([&] {
    peer_listener.emplace(reactor, nullptr, [](Greeting) {});
    FERRULE_ASSERT(
        peer_listener->open({.port = 0}, *Address::numeric("127.0.0.1"), {}, self).has_value());
    peer_listener->begin_epoch(epoch, 1);
  });
  const Descriptor asking = connect_to(local_address_of(self.id)).value();
  if (request && request->tag == model.tag) {
    trickle(input, reactor, asking, bytes);
    Descriptor asked;
    turn_until(reactor, [&] { return static_cast<bool>(asked = accept()); });
    const auto reply = input.bytes(input.below(64));
    ::send(asked.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
    ::shutdown(asked.get(), SHUT_WR);
    Bytes forth;
    Bytes back;
    turn_until(reactor, [&] { return !drain(asked, forth) && !drain(asking, back); });
    FERRULE_ASSERT(std::ranges::equal(forth, std::span(bytes).subspan(sizeof(FrameHeader))));
    FERRULE_ASSERT(back.size() >= sizeof(FrameHeader) &&
                   std::ranges::equal(std::span(back).subspan(sizeof(FrameHeader)), reply));
  } else {
    ::send(asking.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    ::shutdown(asking.get(), SHUT_WR);
    turn_until(reactor, [&] {
      peer_listener->begin_epoch(epoch, 1);
      return is_fully_closed(asking);
    });
    FERRULE_ASSERT(!accept());
  }
  reactor.call([&] { peer_listener.reset(); });
}

/// A real client, and a path that cuts and changes the bytes of either end. Only a holder of the
/// secret gets a hello through, and unchanged. On a sound path it always does.
void fuzz_handshake(Input& input, Reactor& reactor) {
  static const SecretPtr ours = Secret::load("the secret of this run", {}).value();
  static const std::array secrets{ours, ours, Secret::load("that of another run", {}).value(),
                                  SecretPtr()};
  const SecretPtr& theirs = secrets[input.below(secrets.size())];
  const FrameHeader hello{.kind = FrameKind::peer_hello, .call = input.number()};
  const Address address = local_address_of(random_id());
  std::optional<Acceptor> acceptor;
  bool greeted = false;
  reactor.call([&] {
    acceptor.emplace(reactor, listen_on(address).value(), ours, [&](Greeting greeting) {
      FERRULE_ASSERT(theirs == ours && !std::exchange(greeted, true));
      FERRULE_ASSERT(std::ranges::equal(bytes_of(greeting.hello), bytes_of(hello)));
    });
  });
  SocketPair near;
  const Descriptor far = connect_to(address).value();
  Connection client(std::move(near.theirs));
  FERRULE_ASSERT(client.secure(theirs, Connection::Role::dials).has_value());

  bool sound = true;
  const auto carried_from = [&](const Descriptor& socket) {
    Bytes sent;
    drain(socket, sent);
    Bytes carried = sent;
    for (std::size_t faults = input.below(8); faults > 0; --faults) damage(input, carried);
    if (input.rarely()) append(carried, input.bytes(input.below(32)));
    sound = sound && carried == sent;
    return carried;
  };
  bool said_hello = false;
  for (int trip = 0; trip < 3 && !said_hello; ++trip) {
    const auto event = client.shake_hands();
    if (event && *event == 0) {
      FERRULE_ASSERT(theirs == ours || !theirs);
      said_hello = client.write(bytes_of(hello)) > 0;
    }
    trickle(input, reactor, far, carried_from(near.ours));
    const Bytes answer = carried_from(far);
    ::send(near.ours.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
  }
  ::shutdown(far.get(), SHUT_WR);
  turn_until(reactor, [&] { return is_fully_closed(far); });
  reactor.call([&] { acceptor.reset(); });
  FERRULE_ASSERT(greeted || !sound || theirs != ours);
}

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace ferrule::fuzz;
  run_one_of({fuzz_hello, fuzz_relay, fuzz_handshake}, {data, size});
  return 0;
}
