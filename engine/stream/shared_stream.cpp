// Two rings in a memfd, one for each direction. The Unix socket that carried the memfd stays open:
// a byte on it wakes the other side, and its end says that the other side is gone. The memory has
// no name, so it disappears with the two processes however they die.
//
// A small frame lies whole in the ring, and the handler reduces straight out of it. A large payload
// is lent instead: the ring only says where it lies, and the reader takes it from there. An owner
// that wants its memory back revokes its loans, and waits for a read that has already begun.
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "engine/base/diagnostics.h"
#include "engine/base/fifo.h"
#include "engine/loop/reactor.h"
#include "engine/net/socket.h"
#include "engine/stream/shared_ring.h"
#include "engine/stream/stream.h"

namespace ferrule {
namespace {

using Line = SharedRing::Line;

constexpr std::size_t ring_bytes = SharedRing::data_bytes;
constexpr std::size_t shared_bytes = 2 * sizeof(SharedRing);
/// Below this, a copy costs less than the wait for the reader.
constexpr std::size_t min_lent_bytes = 64 * kib;

constexpr std::uint32_t zero = 0;

/// They outlive their stream while the other end reads a lent payload.
struct Ends {
  Ends(Descriptor own_socket, SharedMapping own_rings, int side)
      : socket(std::move(own_socket)),
        rings(std::move(own_rings)),
        out(reinterpret_cast<SharedRing*>(rings.bytes().data())[side]),
        in(reinterpret_cast<SharedRing*>(rings.bytes().data())[1 - side]) {}

  Descriptor socket;
  SharedMapping rings;
  SharedRing& out;
  SharedRing& in;
};

struct OtherEnd final : Reader {
  explicit OtherEnd(std::shared_ptr<Ends> stream_ends) : ends(std::move(stream_ends)) {}

  bool has_let_go() override {
    if (ends->out.reading == 0) return true;
    // A reader ends its side of the socket only between two reads, or by dying.
    if (!has_hung_up(ends->socket) && Clock::now() < deadline) return false;
    ends->out.overrun = 1;
    return true;
  }

  std::shared_ptr<Ends> ends;
  TimePoint deadline;  ///< A reader that has got no further by then counts as lost.
};

class SharedStream final : public Stream, Poller {
 public:
  SharedStream(Reactor& reactor, std::shared_ptr<Ends> ends, StreamHandler& handler,
               std::optional<Duration> patience)
      : Stream(reactor),
        Poller(reactor),
        ends_(std::move(ends)),
        out_(ends_->out),
        in_(ends_->in),
        handler_(handler),
        patience_(patience),
        memory_(ends_->socket),
        watch_(reactor, ends_->socket.get(), [this](unsigned) { on_doorbell(); }) {
    out_.zero_address = reinterpret_cast<std::uintptr_t>(&zero);
  }

  bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) override {
    if (closed_) return true;
    Outgoing frame{{header}, payload, token};
    const auto where = patience_ && header.length >= min_lent_bytes
                           ? memory_.offer({payload, header.length}, !header.lent)
                           : std::nullopt;
    frame.line.header.lent = where.has_value();
    frame.line.where = where.value_or(Whereabouts{});
    reactor_.counters().shared_memory_bytes += header.length;
    if (backlog_.empty() && write(frame)) return !where;
    backlog_.push(frame);
    return header.length == 0;
  }

  bool let_go() override {
    if (closed_) return false;
    out_.revoked_below = written_;
    if (!loans_.empty() && out_.reading != 0) return false;
    while (!loans_.empty()) loans_.pop();
    while (!backlog_.empty()) backlog_.pop();
    return true;
  }

  void forsake() override {
    if (!closed_) reader_->deadline = TimePoint();
  }

  [[nodiscard]] std::size_t backlog_bytes() const override {
    std::size_t bytes = 0;
    for (const Fifo<Outgoing>* frames : {&backlog_, &loans_}) {
      for (std::size_t index = 0; index < frames->size(); ++index) {
        bytes += sizeof(FrameHeader) + (*frames)[index].line.header.length;
      }
    }
    return bytes;
  }

  void read_gauges(std::vector<Gauge>& gauges) const override {
    const std::size_t backlog = backlog_bytes();
    gauges.push_back({.path = Path::shared_memory,
                      .bytes_sent = written_ + lent_bytes_,
                      .bytes_received = read_ + borrowed_bytes_,
                      .backlog_bytes = backlog,
                      .unread = backlog > 0});
  }

 private:
  struct Outgoing {
    Line line;
    const std::byte* payload;
    std::uint64_t token;
    std::uint64_t position = 0;  ///< In the ring, once it is written.
  };

  class LentPayload final : public RemotePayload {
   public:
    LentPayload(const SharedStream& stream, const Line& line) : stream_(stream), line_(line) {}

    [[nodiscard]] std::size_t read(std::byte* place) const override {
      SharedRing& ring = stream_.in_;
      const std::size_t bytes = stream_.memory_.copy(line_.where, {place, line_.header.length},
                                                     ring.zero_address, &ring.reading);
      if (bytes > 0) stream_.check_overrun();
      refused = bytes < line_.header.length;
      return bytes;
    }

    mutable bool refused = false;

   private:
    const SharedStream& stream_;
    const Line& line_;
  };

  void close() override {
    if (std::exchange(closed_, true)) return;
    watch_.stop();
    out_.revoked_below = UINT64_MAX;
    const bool is_read = !loans_.empty() && !reader_->has_let_go();
    ::shutdown(ends_->socket.get(), is_read ? SHUT_WR : SHUT_RDWR);
    if (is_read) reactor_.pin_for(std::move(reader_));
  }

  void fail(const Error& cause) {
    close();
    handler_.on_closed(cause);
  }

  // Writing.

  /// Where a frame would start, if there is room for it. The line of a loan holds its answer.
  [[nodiscard]] std::optional<std::uint64_t> room_for(const FrameHeader& header) const {
    const std::size_t size = SharedRing::footprint(header);
    const std::size_t to_end = ring_bytes - written_ % ring_bytes;
    const std::uint64_t start = written_ + (size > to_end ? to_end : 0);
    if (!loans_.empty() && start + size - loans_[0].position > ring_bytes) return std::nullopt;
    if (start + size - known_read_ > ring_bytes) known_read_ = out_.read;
    if (start + size - known_read_ > ring_bytes) return std::nullopt;
    return start;
  }

  bool write(Outgoing& frame) {
    const FrameHeader& header = frame.line.header;
    const auto start = room_for(header);
    if (!start) return false;
    frame.position = *start;
    if (header.lent) {
      if (loans_.empty()) reader_->deadline = Clock::now() + *patience_;
      loans_.push(frame);
    }
    if (*start != written_) {
      std::memcpy(out_.data + written_ % ring_bytes, &SharedRing::wrap_marker,
                  sizeof(SharedRing::wrap_marker));
    }
    std::byte* at = out_.data + *start % ring_bytes;
    std::memcpy(at, &frame.line, sizeof(Line));
    if (!header.lent && header.length > 0) {
      std::memcpy(at + sizeof(Line), frame.payload, header.length);
    }
    out_.written = written_ = *start + SharedRing::footprint(header);
    wake(out_.reader_asleep);
    return true;
  }

  [[nodiscard]] bool has_returned_loan() const {
    return !loans_.empty() && out_.read > loans_[0].position;
  }

  void take_loan_back() {
    Outgoing frame = loans_.pop();
    reader_->deadline = Clock::now() + *patience_;
    Line answer;
    std::memcpy(&answer, out_.data + frame.position % ring_bytes, sizeof(Line));
    if (answer.refused != 0) {
      memory_.on_refused(frame.line.where);
      frame.line.header.lent = false;
      return backlog_.push(frame);
    }
    lent_bytes_ += frame.line.header.length;
    reactor_.counters().single_copy_bytes += frame.line.header.length;
    handler_.on_sent(frame.token);
  }

  // Reading.

  /// Returns the frame's length, or nothing if no frame has come.
  std::optional<std::size_t> read() {
    const std::uint64_t available = in_.written.load() - read_;
    if (available == 0) return std::nullopt;
    // The other process can write here at any time, so only this copy is checked and trusted.
    Line line;
    const std::size_t offset = read_ % ring_bytes;
    std::byte* const at = in_.data + offset;
    std::memcpy(&line, at, sizeof(line));
    const bool wraps = line.header.magic == SharedRing::wrap_marker;
    const std::size_t size = wraps ? ring_bytes - offset : SharedRing::footprint(line.header);
    if (available > ring_bytes || size > available || offset + size > ring_bytes) {
      fail({ErrorCode::protocol, "the shared ring is corrupt"});
      return std::nullopt;
    }
    ++arrivals_;
    if (wraps) {
      line.header.length = 0;
    } else if (!line.header.lent) {
      handler_.on_frame(line.header, {at + sizeof(Line), line.header.length});
    } else if (!read_lent(line)) {
      line.refused = 1;
      std::memcpy(at, &line, sizeof(line));
    }
    in_.read = read_ += size;
    wake(in_.writer_asleep);
    return std::size_t{line.header.length};
  }

  /// False if the payload could not be read.
  bool read_lent(const Line& line) {
    const LentPayload remote(*this, line);
    const auto mapped = memory_.find(line.where, line.header.length);
    borrowed_bytes_ += line.header.length;
    in_.reading = 1;
    if (read_ < in_.revoked_below) {
      // Its owner has it back.
    } else if (mapped.empty()) {
      handler_.on_remote(line.header, remote);
    } else {
      handler_.on_frame(line.header, mapped);
      check_overrun();
    }
    in_.reading = 0;
    return !remote.refused;
  }

  /// Wrong values may be in this peer's own input by now, so it must not go on.
  void check_overrun() const {
    if (in_.overrun == 0) return;
    throw std::runtime_error("it stalled for too long while it read another peer's memory");
  }

  /// One large frame at a time, so that what it produced is sent on while it is in cache.
  bool poll() override {
    bool worked = false;
    for (; !closed_ && has_returned_loan(); worked = true) take_loan_back();
    for (int frames = 0; frames < 16 && !closed_; ++frames) {
      const auto length = read();
      worked = worked || length;
      if (!length || *length >= min_lent_bytes) break;
    }
    for (; !closed_ && !backlog_.empty() && write(backlog_.front()); worked = true) {
      const Outgoing sent = backlog_.pop();
      if (sent.line.header.length > 0 && !sent.line.header.lent) handler_.on_sent(sent.token);
    }
    return worked;
  }

  bool prepare_to_sleep() override {
    if (closed_) return true;
    in_.reader_asleep = 1;
    if (!backlog_.empty() || !loans_.empty()) out_.writer_asleep = 1;
    return in_.written.load() == read_ && !has_returned_loan() &&
           (backlog_.empty() || !room_for(backlog_.front().line.header));
  }

  void wake(std::atomic<std::uint32_t>& asleep) {
    if (asleep.load() != 0 && asleep.exchange(0) != 0 && !closed_) {
      ::send(ends_->socket.get(), "", 1, MSG_NOSIGNAL);
    }
  }

  void on_doorbell() {
    const bool gone = !memory_.drain_socket();
    // What the other side wrote before it went is delivered first; its end stays readable.
    if (!poll() && gone && !closed_) fail({ErrorCode::unreachable, "the connection was closed"});
  }

  std::shared_ptr<Ends> ends_;
  SharedRing& out_;
  SharedRing& in_;
  StreamHandler& handler_;
  std::optional<Duration> patience_;
  std::unique_ptr<OtherEnd> reader_ = std::make_unique<OtherEnd>(ends_);
  PeerMemory memory_;
  Watch watch_;
  bool closed_ = false;
  std::uint64_t written_ = 0;
  std::uint64_t read_ = 0;
  mutable std::uint64_t known_read_ = 0;  // Of `out_`. Looking costs a cache miss.
  std::uint64_t lent_bytes_ = 0;
  std::uint64_t borrowed_bytes_ = 0;
  Fifo<Outgoing> backlog_;
  Fifo<Outgoing> loans_;  // Written, and not yet read.
};

Result<StreamPtr> open_stream(Reactor& reactor, Descriptor socket, const Descriptor& memory,
                              int side, StreamHandler& handler, std::optional<Duration> patience) {
  auto rings = SharedMapping::map(memory, PROT_READ | PROT_WRITE);
  if (!rings) return rings.error();
  if (rings->bytes().size() != shared_bytes) {
    return Error{ErrorCode::protocol, "the shared rings have the wrong size"};
  }
  ::madvise(rings->bytes().data(), shared_bytes, MADV_DONTFORK);
  auto ends = std::make_shared<Ends>(std::move(socket), std::move(*rings), side);
  return StreamPtr(new SharedStream(reactor, std::move(ends), handler, patience));
}

}  // namespace

Result<StreamPtr> dial_shared_stream(Reactor& reactor, Descriptor socket, const FrameHeader& hello,
                                     StreamHandler& handler, std::optional<Duration> patience) {
  const auto memory = SharedMapping::make_file(shared_bytes);
  if (!memory) return memory.error();
  if (!send_with_descriptor(socket, memory->get(), bytes_of(hello))) {
    return system_error("cannot share memory", errno);
  }
  return open_stream(reactor, std::move(socket), *memory, 0, handler, patience);
}

Result<StreamPtr> accept_shared_stream(Reactor& reactor, Descriptor socket, const Descriptor& rings,
                                       StreamHandler& handler, std::optional<Duration> patience) {
  return open_stream(reactor, std::move(socket), rings, 1, handler, patience);
}

}  // namespace ferrule
