// Two rings in a memfd, one for each direction. The Unix socket that carried the memfd stays open:
// a byte on it wakes the other side, and its end says that the other side is gone. The memory has
// no name, so it disappears with the two processes however they die.
//
// A frame lies whole in the ring, and the handler reduces straight out of it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <optional>

#include "engine/base/diagnostics.h"
#include "engine/base/fifo.h"
#include "engine/base/slot_pool.h"
#include "engine/loop/reactor.h"
#include "engine/stream/stream.h"

namespace ferrule {
namespace {

constexpr std::size_t line_bytes = 64;
constexpr std::size_t ring_bytes = 2 * mib;
static_assert(ring_bytes >= 2 * (max_slot_bytes + line_bytes));

/// In place of a header's magic: the next frame is at the start of the ring.
constexpr std::uint16_t wrap_marker = 0;

constexpr std::size_t footprint(std::size_t payload_bytes) {
  return line_bytes + (payload_bytes + line_bytes - 1) / line_bytes * line_bytes;
}

struct Ring {
  alignas(line_bytes) std::atomic<std::uint64_t> written;
  alignas(line_bytes) std::atomic<std::uint64_t> read;
  alignas(line_bytes) std::atomic<std::uint32_t> reader_asleep;
  std::atomic<std::uint32_t> writer_asleep;
  alignas(line_bytes) std::byte data[ring_bytes];
};

constexpr std::size_t shared_bytes = 2 * sizeof(Ring);

struct Unmap {
  void operator()(Ring* rings) const { ::munmap(rings, shared_bytes); }
};

using Rings = std::unique_ptr<Ring[], Unmap>;

class SharedStream final : public Stream, Poller {
 public:
  SharedStream(Reactor& reactor, Descriptor socket, Rings rings, int side, StreamHandler& handler)
      : Stream(reactor),
        Poller(reactor),
        socket_(std::move(socket)),
        rings_(std::move(rings)),
        out_(rings_[side]),
        in_(rings_[1 - side]),
        handler_(handler),
        watch_(reactor, socket_.get(), [this](unsigned) { on_doorbell(); }) {}

  bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) override {
    if (!socket_ || (backlog_.empty() && write(header, payload))) return true;
    backlog_.push({header, payload, token});
    return header.length == 0;
  }

  [[nodiscard]] std::size_t backlog_bytes() const override {
    std::size_t bytes = 0;
    for (std::size_t index = 0; index < backlog_.size(); ++index) {
      bytes += sizeof(FrameHeader) + backlog_[index].header.length;
    }
    return bytes;
  }

  void read_gauges(std::vector<Gauge>& gauges) const override {
    gauges.push_back({.path = Path::shared_memory,
                      .bytes_sent = written_,
                      .bytes_received = read_,
                      .backlog_bytes = backlog_bytes(),
                      .unread = !backlog_.empty()});
  }

 private:
  struct Queued {
    FrameHeader header;
    const std::byte* payload;
    std::uint64_t token;
  };

  void close() override {
    if (!socket_) return;
    watch_.stop();
    ::shutdown(socket_.get(), SHUT_RDWR);
    socket_ = Descriptor();
  }

  void fail(const Error& cause) {
    close();
    handler_.on_closed(cause);
  }

  /// Where a frame would start, counted like `written_`, if there is room for it.
  [[nodiscard]] std::optional<std::uint64_t> room_for(const FrameHeader& header) const {
    const std::size_t size = footprint(header.length);
    const std::size_t to_end = ring_bytes - written_ % ring_bytes;
    const std::uint64_t start = written_ + (size > to_end ? to_end : 0);
    if (start + size - out_.read.load() > ring_bytes) return std::nullopt;
    return start;
  }

  bool write(const FrameHeader& header, const std::byte* payload) {
    const auto start = room_for(header);
    if (!start) return false;
    if (*start != written_) {
      std::memcpy(out_.data + written_ % ring_bytes, &wrap_marker, sizeof(wrap_marker));
    }
    std::byte* at = out_.data + *start % ring_bytes;
    std::memcpy(at, &header, sizeof(header));
    if (header.length > 0) std::memcpy(at + line_bytes, payload, header.length);
    reactor_.counters().shared_memory_bytes += header.length;
    out_.written = written_ = *start + footprint(header.length);
    wake(out_.reader_asleep);
    return true;
  }

  bool read() {
    const std::uint64_t available = in_.written.load() - read_;
    if (available == 0) return false;
    // The other process can write here at any time, so only this copy is checked and trusted.
    FrameHeader header;
    const std::size_t offset = read_ % ring_bytes;
    std::memcpy(&header, in_.data + offset, sizeof(header));
    const bool wraps = header.magic == wrap_marker;
    const std::size_t size = wraps ? ring_bytes - offset : footprint(header.length);
    if (available > ring_bytes || size > available || offset + size > ring_bytes) {
      fail({ErrorCode::protocol, "the shared ring is corrupt"});
      return false;
    }
    ++arrivals_;
    if (!wraps) handler_.on_frame(header, {in_.data + offset + line_bytes, header.length});
    in_.read = read_ += size;
    wake(in_.writer_asleep);
    return true;
  }

  bool poll() override {
    bool worked = false;
    for (int frames = 0; frames < 16 && socket_ && read(); ++frames) worked = true;
    while (socket_ && !backlog_.empty() &&
           write(backlog_.front().header, backlog_.front().payload)) {
      const Queued sent = backlog_.pop();
      if (sent.header.length > 0) handler_.on_sent(sent.token);
      worked = true;
    }
    return worked;
  }

  // Each side sets its flag before it looks at the positions, and moves its position before it
  // looks at the flags. All are sequentially consistent, so no wake-up is lost.
  bool prepare_to_sleep() override {
    if (!socket_) return true;
    in_.reader_asleep = 1;
    if (!backlog_.empty()) out_.writer_asleep = 1;
    return in_.written.load() == read_ && (backlog_.empty() || !room_for(backlog_.front().header));
  }

  void wake(std::atomic<std::uint32_t>& asleep) {
    if (asleep.load() != 0 && asleep.exchange(0) != 0 && socket_) {
      ::send(socket_.get(), "", 1, MSG_NOSIGNAL);
    }
  }

  void on_doorbell() {
    char rings[64];
    const ssize_t result = ::recv(socket_.get(), rings, sizeof(rings), 0);
    const bool gone = result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR);
    // What the other side wrote before it went is delivered first; its end stays readable.
    if (!poll() && gone && socket_) fail({ErrorCode::unreachable, "the connection was closed"});
  }

  Descriptor socket_;  // Empty once closed.
  Rings rings_;
  Ring& out_;
  Ring& in_;
  StreamHandler& handler_;
  Watch watch_;
  std::uint64_t written_ = 0;
  std::uint64_t read_ = 0;
  Fifo<Queued> backlog_;
};

Result<StreamPtr> open_stream(Reactor& reactor, Descriptor socket, const Descriptor& memory,
                              int side, StreamHandler& handler) {
  void* mapped = ::mmap(nullptr, shared_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (mapped == MAP_FAILED) return system_error("cannot map the shared rings", errno);
  ::madvise(mapped, shared_bytes, MADV_DONTFORK);
  return StreamPtr(new SharedStream(reactor, std::move(socket), Rings(static_cast<Ring*>(mapped)),
                                    side, handler));
}

bool send_with_descriptor(const Descriptor& socket, FrameHeader hello, int descriptor) {
  iovec part{&hello, sizeof(hello)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  const msghdr message{nullptr, 0, &part, 1, control, sizeof(control), 0};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL) == sizeof(hello);
}

}  // namespace

Result<StreamPtr> dial_shared_stream(Reactor& reactor, Descriptor socket, const FrameHeader& hello,
                                     StreamHandler& handler) {
  const Descriptor memory(::memfd_create("ferrule", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memory || ::ftruncate(memory.get(), shared_bytes) != 0 ||
      ::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0 ||
      !send_with_descriptor(socket, hello, memory.get())) {
    return system_error("cannot share memory", errno);
  }
  return open_stream(reactor, std::move(socket), memory, 0, handler);
}

Result<StreamPtr> accept_shared_stream(Reactor& reactor, Descriptor socket, const Descriptor& rings,
                                       StreamHandler& handler) {
  // Without the seal the other process could shrink the file, and our next read would be a SIGBUS.
  const int seals = ::fcntl(rings.get(), F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(rings.get(), &status) != 0 ||
      status.st_size != shared_bytes) {
    return Error{ErrorCode::protocol, "the shared rings are not sealed at the right size"};
  }
  return open_stream(reactor, std::move(socket), rings, 1, handler);
}

}  // namespace ferrule
