// Feeds the fuzzer's bytes to a real reactor, through sockets that are this process's own.
#pragma once

#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "engine/base/diagnostics.h"
#include "engine/base/memory.h"
#include "engine/loop/reactor.h"
#include "engine/stream/stream.h"
#include "tests/fuzz/input.h"

namespace ferrule::fuzz {

using Bytes = std::vector<std::byte>;

inline constexpr std::size_t max_placed_bytes = 100 * kib;

/// Each call lets the loop turn once. One that never ends is a hang, which libFuzzer reports.
template <class Condition>
void turn_until(Reactor& reactor, const Condition& condition) {
  bool met = false;
  while (!met) reactor.call([&] { met = condition(); });
}

inline void append(Bytes& bytes, std::span<const std::byte> more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

inline void damage(Input& input, Bytes& bytes) {
  if (!input.rarely() || bytes.empty()) return;
  const std::size_t at = input.below(bytes.size());
  input.flag() ? bytes.resize(at) : void(bytes[at] = static_cast<std::byte>(input.raw(1)));
}

inline bool is_header(const Bytes& bytes, std::size_t at, FrameHeader& header) {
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

inline bool has_been_read(const Descriptor& socket) {
  int unread = 0;
  return ::ioctl(socket.get(), TIOCOUTQ, &unread) != 0 || unread == 0;
}

/// Sends in pieces, each once the one before has been read.
inline void trickle(Input& input, Reactor& reactor, const Descriptor& socket,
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
}

using Part = void (*)(Input&, Reactor&);

/// The first choice picks the part and the engine.
inline void run_one_of(std::initializer_list<Part> parts, Input input) {
  static const std::array reactors{Reactor::start({Engine::epoll}).value(),
                                   Reactor::start({Engine::automatic}).value()};
  const std::size_t choice = input.below(parts.size() * reactors.size());
  parts.begin()[choice % parts.size()](input, *reactors[choice / parts.size()]);
}

}  // namespace ferrule::fuzz
