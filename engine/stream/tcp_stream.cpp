// Headers and small payloads go through buffers, so that many frames share one system call. Large
// payloads move straight between the socket and their place: through io_uring where the reactor
// offers it and they go in the clear, and when the socket is ready otherwise.
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "engine/base/diagnostics.h"
#include "engine/base/fifo.h"
#include "engine/base/memory.h"
#include "engine/loop/reactor.h"
#include "engine/stream/stream.h"

namespace ferrule {
namespace {

/// Below this a plain system call costs less than a turn of the ring.
constexpr std::size_t offload_threshold = 32 * kib;

bool would_block(ssize_t error) { return error == EAGAIN || error == EINTR; }

class TcpStream final : public Stream, TransferOwner {
 public:
  TcpStream(Reactor& reactor, Connection connection, StreamHandler& handler, ZeroCopy zero_copy)
      : Stream(reactor),
        connection_(std::move(connection)),
        handler_(handler),
        zero_copy_(zero_copy),
        watch_(reactor, connection_.socket().get(), [this](unsigned events) { on_ready(events); }),
        flush_(reactor, [this] { write(); }),
        resume_(reactor, [this] { read(); }) {
    connection_.read_ahead();
    if (connection_.has_unread()) resume_.fire_by(Clock::now());
  }

  bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) override {
    if (!connection_) return true;
    flush_.schedule();
    FrameHeader sent = header;
    sent.acknowledge_now = header.length >= offload_threshold && wants_zero_copy();
    output_.insert(output_.end(), bytes_of(sent).begin(), bytes_of(sent).end());
    if (header.length <= max_copied_bytes) {
      output_.insert(output_.end(), payload, payload + header.length);
      return true;
    }
    large_.push({output_start_ + output_.size(), {payload, header.length}, token, 0});
    return false;
  }

  [[nodiscard]] std::size_t backlog_bytes() const override {
    std::size_t bytes = output_.size() - output_sent_;
    for (std::size_t index = 0; index < large_.size(); ++index)
      bytes += large_[index].unsent.size();
    return bytes;
  }

  void read_gauges(std::vector<Gauge>& gauges) const override {
    gauges.emplace_back(read_gauge(connection_.socket())).backlog_bytes += backlog_bytes();
  }

  void abandon() override {
    if (connection_) reset_connection(connection_.socket());
  }

 private:
  struct LargePayload {
    std::uint64_t after;  ///< Its place among all the bytes that ever went through `output_`.
    std::span<const std::byte> unsent;
    std::uint64_t token;
    unsigned pins;
  };

  void close() override {
    if (!connection_) return;
    watch_.stop();
    resume_.cancel();
    if (transfers_ > 0) {
      // A reset discards the zero-copy data that is still in the socket.
      reset_connection(connection_.socket());
      reactor_.offload()->abandon(this);
    } else {
      // Last words, such as the reason for an eviction, go out if the socket has room.
      if (large_.empty() && output_sent_ < output_.size()) {
        connection_.write(std::span(output_).subspan(output_sent_));
      }
      ::shutdown(connection_.socket().get(), SHUT_RDWR);
    }
    connection_ = Connection();
  }

  void fail(const Error& cause) {
    if (cause.code != ErrorCode::closed) abandon();
    close();
    handler_.on_closed(cause);
  }

  void fail(int error) {
    if (error == 0) {
      // A reset also reads as the end, once a send has taken its error. But it leaves no peer.
      const auto orderly = is_connected(connection_.socket());
      return fail(Error{orderly && *orderly ? ErrorCode::closed : ErrorCode::unreachable,
                        "the connection was closed"});
    }
    if (error == EBADMSG) return fail(Error{ErrorCode::protocol, "a TLS record was corrupt"});
    fail(Error{ErrorCode::unreachable, std::generic_category().message(error)});
  }

  [[nodiscard]] bool can_offload() const {
    return reactor_.offload() != nullptr && !connection_.encrypted();
  }

  void on_ready(unsigned events) {
    if ((events & POLLIN) != 0) read();
    if ((events & POLLOUT) != 0) {
      watch_.want(POLLOUT, false);
      write_blocked_ = false;
      write();
    }
  }

  // Sending.

  [[nodiscard]] bool wants_zero_copy() const {
    return zero_copy_ != ZeroCopy::never && can_offload() &&
           reactor_.offload()->supports_zero_copy();
  }

  void write() {
    while (connection_ && !write_blocked_ && !sending_) {
      LargePayload* next = large_sent_ < large_.size() ? &large_[large_sent_] : nullptr;
      const std::size_t end = next != nullptr ? next->after - output_start_ : output_.size();
      const std::span buffered(output_.data() + output_sent_, end - output_sent_);
      if (next == nullptr && buffered.empty()) break;
      const bool offloaded =
          next != nullptr && next->unsent.size() >= offload_threshold && can_offload();
      if (offloaded && buffered.empty()) {
        sending_ = true;
        submit(wants_zero_copy() ? Transfer::Kind::send_zero_copy : Transfer::Kind::send,
               {const_cast<std::byte*>(next->unsent.data()), next->unsent.size()},
               large_retired_ + large_sent_);
      } else {
        write_now(buffered, next != nullptr && !offloaded ? next->unsent : buffered.first(0),
                  offloaded ? MSG_MORE : 0);
      }
    }
  }

  void write_now(std::span<const std::byte> buffered, std::span<const std::byte> large, int flags) {
    const ssize_t result = connection_.write(buffered, large, flags);
    if (result < 0) return would_block(-result) ? wait_for_room() : fail(static_cast<int>(-result));
    const auto written = static_cast<std::size_t>(result);
    if (written < buffered.size() + large.size()) wait_for_room();
    consume_output(std::min(written, buffered.size()));
    if (written > buffered.size()) advance_large(written - buffered.size());
  }

  void wait_for_room() {
    write_blocked_ = true;
    watch_.want(POLLOUT, true);
  }

  void consume_output(std::size_t bytes) {
    output_sent_ += bytes;
    if (2 * output_sent_ < output_.size()) return;
    output_.erase(output_.begin(), output_.begin() + static_cast<std::ptrdiff_t>(output_sent_));
    output_start_ += std::exchange(output_sent_, 0);
  }

  void advance_large(std::size_t bytes) {
    LargePayload& payload = large_[large_sent_];
    payload.unsent = payload.unsent.subspan(bytes);
    if (payload.unsent.empty()) ++large_sent_;
    retire_large();
  }

  void retire_large() {
    while (connection_ && large_sent_ > 0 && large_.front().pins == 0) {
      --large_sent_;
      ++large_retired_;
      handler_.on_sent(large_.pop().token);
    }
  }

  void drop_zero_copy(std::string_view reason) {
    if (std::exchange(zero_copy_, ZeroCopy::never) == ZeroCopy::never) return;
    reactor_.counters().zero_copy_dropped += 1;
    log_debug("a connection stops using zero-copy send: {}", reason);
  }

  void on_send_result(const Transfer& transfer, int result, bool pinned) {
    sending_ = false;
    if (pinned) ++large_[transfer.cookie - large_retired_].pins;
    const bool zero_copy = transfer.kind == Transfer::Kind::send_zero_copy;
    if (result > 0) {
      if (zero_copy) reactor_.counters().zero_copy_sends += 1;
      advance_large(static_cast<std::size_t>(result));
    } else if (zero_copy && (result == -ENOMEM || result == -ENOBUFS)) {
      drop_zero_copy("the memlock limit refuses it");
    } else if (zero_copy && (result == -EINVAL || result == -EOPNOTSUPP)) {
      drop_zero_copy("the kernel cannot say whether it copies");
    } else if (would_block(-result)) {
      wait_for_room();
    } else {
      return fail(-result);
    }
    write();
  }

  void on_unpinned(const Transfer& transfer, bool kernel_copied) override {
    --transfers_;
    if (kernel_copied && zero_copy_ == ZeroCopy::automatic) drop_zero_copy("the kernel copies");
    --large_[transfer.cookie - large_retired_].pins;
    retire_large();
  }

  // Receiving. One call makes one pass, so that what it produced is sent on while it is in cache.

  void read() {
    const std::uint64_t before = arrivals_;
    read_once();
    if (arrivals_ != before && connection_.has_unread()) resume_.fire_by(Clock::now());
  }

  void read_once() {
    if (!unplaced_.empty()) {
      read_large();
      if (!connection_ || !unplaced_.empty()) return;
    }
    const ssize_t result = connection_.read(std::span(input_).subspan(input_size_));
    if (!account_read(result)) return;
    input_size_ += static_cast<std::size_t>(result);
    parse();
    if (connection_ && !unplaced_.empty()) read_large();
  }

  /// Whether bytes came. If the connection ended, this fails the stream.
  bool account_read(ssize_t result) {
    if (result > 0) {
      ++arrivals_;
    } else if (!would_block(-result)) {
      fail(static_cast<int>(-result));
    }
    return result > 0;
  }

  void parse() {
    std::span<const std::byte> rest(input_.data(), input_size_);
    while (connection_ && !rest.empty()) {
      if (const auto valid = check_header_start(rest); !valid) return fail(valid.error());
      if (rest.size() < sizeof(FrameHeader)) break;
      FrameHeader header;
      std::memcpy(&header, rest.data(), sizeof(header));
      const auto payload = rest.subspan(sizeof(header));
      if (header.length <= payload.size()) {
        rest = payload.subspan(header.length);
        handler_.on_frame(header, payload.first(header.length));
      } else if (header.length > max_copied_bytes) {
        begin_large(header, payload);
        rest = rest.last(0);
      } else {
        break;
      }
    }
    std::memmove(input_.data(), rest.data(), rest.size());
    input_size_ = rest.size();
  }

  void begin_large(const FrameHeader& header, std::span<const std::byte> start) {
    std::byte* place = handler_.place(header);
    if (!connection_) return;
    if (place == nullptr) {
      return fail(make_error(ErrorCode::protocol, "a frame of {} bytes was refused",
                             std::size_t{header.length}));
    }
    std::memcpy(place, start.data(), start.size());
    placing_ = header;
    unplaced_ = std::span(place, header.length).subspan(start.size());
  }

  void read_large() {
    if (unplaced_.size() >= offload_threshold && can_offload()) {
      watch_.want(POLLIN, false);
      return submit(Transfer::Kind::receive, unplaced_, 0);
    }
    advance_unplaced(connection_.read(unplaced_));
  }

  void advance_unplaced(ssize_t result) {
    if (!account_read(result)) return;
    unplaced_ = unplaced_.subspan(static_cast<std::size_t>(result));
    if (!unplaced_.empty()) return;
    if (placing_.acknowledge_now) enable_tcp_option(connection_.socket(), TCP_QUICKACK);
    handler_.on_placed(placing_);
  }

  // io_uring.

  void submit(Transfer::Kind kind, std::span<std::byte> bytes, std::uint64_t cookie) {
    reactor_.offload()->submit(
        {this, kind, connection_.socket().get(), bytes.data(), bytes.size(), cookie});
    ++transfers_;
  }

  void on_transferred(const Transfer& transfer, int result, bool pinned) override {
    if (!pinned) --transfers_;
    if (transfer.kind != Transfer::Kind::receive) return on_send_result(transfer, result, pinned);
    watch_.want(POLLIN, true);
    advance_unplaced(result);
    if (connection_ && result > 0) read();
  }

  Connection connection_;  // Empty once closed.
  StreamHandler& handler_;
  ZeroCopy zero_copy_;
  Watch watch_;
  Deferred flush_;
  Timer resume_;  // For what TLS has read ahead.
  unsigned transfers_ = 0;

  std::vector<std::byte> output_;
  std::uint64_t output_start_ = 0;
  std::size_t output_sent_ = 0;
  Fifo<LargePayload> large_;
  std::size_t large_sent_ = 0;  // How many at the front of `large_` only wait to be unpinned.
  std::uint64_t large_retired_ = 0;
  bool write_blocked_ = false;
  bool sending_ = false;

  std::array<std::byte, max_copied_bytes + 8 * sizeof(FrameHeader)> input_;
  std::size_t input_size_ = 0;
  FrameHeader placing_;
  std::span<std::byte> unplaced_;
};

}  // namespace

void CloseStream::operator()(Stream* stream) const {
  stream->close();
  stream->reactor_.retire(std::unique_ptr<Stream>(stream));
}

StreamPtr make_tcp_stream(Reactor& reactor, Connection connection, StreamHandler& handler,
                          ZeroCopy zero_copy) {
  return StreamPtr(new TcpStream(reactor, std::move(connection), handler, zero_copy));
}

}  // namespace ferrule
