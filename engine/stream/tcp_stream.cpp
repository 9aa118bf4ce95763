// Headers and small payloads go through buffers, so that many frames share one system call. Large
// payloads move straight between the socket and their place: through io_uring where the reactor
// offers it and they go in the clear, and when the socket is ready otherwise.
//
// Where io_uring cannot send without a copy, the pages are lent to the socket. The receiver may
// then read them after their owner has closed the stream and written other values there. So it says
// when it has taken a lent payload, and uses it only once the sender has vouched that it still held
// the bytes at that time.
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
/// Below this a copy costs less than the two frames that settle a loan.
constexpr std::size_t lending_threshold = 64 * kib;
/// 10 Gbit/s. A copy keeps up with a slower path, where the frames that settle a loan would wait
/// behind the slices and leave the path idle.
constexpr std::uint64_t least_rate_for_lending = 1'250'000'000;
/// A new connection costs less than sending more than this, which nobody wants.
constexpr std::size_t max_stale_bytes = 2 * mib;
/// Other processes share the memlock limit, so a refusal says little about later sends.
constexpr Duration memlock_pause = std::chrono::milliseconds(100);

bool would_block(ssize_t error) { return error == EAGAIN || error == EINTR; }

class TcpStream final : public Stream, TransferOwner {
 public:
  TcpStream(Reactor& reactor, Connection connection, StreamHandler& handler,
            std::optional<ZeroCopy> zero_copy)
      : Stream(reactor),
        connection_(std::move(connection)),
        handler_(handler),
        is_link_(zero_copy.has_value()),
        zero_copy_(zero_copy.value_or(ZeroCopy::never)),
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
    sent.lent =
        header.lent && header.length >= lending_threshold && !sent.acknowledge_now && can_lend();
    append(sent);
    if (header.length <= max_copied_bytes) {
      output_.insert(output_.end(), payload, payload + header.length);
      return true;
    }
    large_.push({output_start_ + output_.size(),
                 {payload, header.length},
                 token,
                 sent.lent ? ++loans_made_ : 0});
    return false;
  }

  bool let_go() override {
    if (!connection_ || (is_link_ && transfers_ > 0) || backlog_bytes() > max_stale_bytes)
      return false;
    copy_unsent_payloads();
    if (is_link_) {
      skipped_ += std::exchange(unplaced_, {}).size();
      while (!placed_.empty()) placed_.pop();
    }
    return true;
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

  void hold_back(bool is_held) override {
    if (std::exchange(is_held_, is_held) && !is_held) flush_.schedule();
  }

  void abandon() override {
    if (connection_) reset_connection(connection_.socket());
  }

 private:
  struct LargePayload {
    std::uint64_t after;  ///< Its place among all the bytes that ever went through `output_`.
    std::span<const std::byte> unsent;
    std::uint64_t token;
    std::uint64_t loan;  ///< Counted from 1. It is 0 unless the receiver has yet to take it.
    unsigned pins = 0;
  };

  struct Placement {
    FrameHeader header;
    std::uint64_t loan = 0;  ///< As the sender counts it.
  };

  void close() override {
    if (!connection_) return;
    watch_.stop();
    resume_.cancel();
    if (transfers_ > 0 || has_open_loan()) {
      // A reset discards the pages that are still in the socket, whose contents may change now.
      reset_connection(connection_.socket());
      if (transfers_ > 0) reactor_.offload()->abandon(this);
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
    return zero_copy_ != ZeroCopy::never && !zero_copy_dropped_ && can_offload() &&
           reactor_.offload()->supports_zero_copy() && Clock::now() >= zero_copy_paused_until_;
  }

  [[nodiscard]] bool can_lend() const {
    return zero_copy_ != ZeroCopy::never && !connection_.encrypted() &&
           reactor_.page_pipe().works() &&
           read_gauge(connection_.socket()).bytes_per_second > least_rate_for_lending;
  }

  void append(const FrameHeader& header) {
    output_.insert(output_.end(), bytes_of(header).begin(), bytes_of(header).end());
  }

  /// The bytes on the wire stay the same, which TLS and the bundles' checksums need.
  void copy_unsent_payloads() {
    std::vector<std::byte> whole;
    whole.reserve(backlog_bytes());
    std::span<const std::byte> buffered = std::span(output_).subspan(output_sent_);
    std::uint64_t position = output_start_ + output_sent_;
    for (; !large_.empty(); ++large_retired_) {
      const LargePayload payload = large_.pop();
      if (payload.unsent.empty()) continue;
      const auto before = buffered.first(payload.after - std::exchange(position, payload.after));
      whole.insert(whole.end(), before.begin(), before.end());
      whole.insert(whole.end(), payload.unsent.begin(), payload.unsent.end());
      buffered = buffered.subspan(before.size());
    }
    whole.insert(whole.end(), buffered.begin(), buffered.end());
    output_ = std::move(whole);
    output_sent_ = large_sent_ = 0;
  }

  void write() {
    if (std::exchange(has_news_of_loans_, false)) {
      append({.kind = FrameKind::loans, .call = loans_taken_, .digest = loans_vouched_});
    }
    while (connection_ && !write_blocked_ && !sending_ && !is_held_) {
      LargePayload* next = large_sent_ < large_.size() ? &large_[large_sent_] : nullptr;
      const std::size_t end = next != nullptr ? next->after - output_start_ : output_.size();
      const std::span buffered(output_.data() + output_sent_, end - output_sent_);
      if (next == nullptr && buffered.empty()) break;
      const bool lent = next != nullptr && next->loan != 0;
      const bool offloaded =
          next != nullptr && next->unsent.size() >= offload_threshold && is_link_ && can_offload();
      if (!lent && !offloaded) {
        write_now(buffered, next != nullptr ? next->unsent : buffered.first(0), 0);
      } else if (!buffered.empty()) {
        write_now(buffered, {}, MSG_MORE);
      } else if (lent) {
        lend(next->unsent);
      } else {
        sending_ = true;
        submit(wants_zero_copy() ? Transfer::Kind::send_zero_copy : Transfer::Kind::send,
               {const_cast<std::byte*>(next->unsent.data()), next->unsent.size()},
               large_retired_ + large_sent_);
      }
    }
  }

  void lend(std::span<const std::byte> payload) {
    const auto result = reactor_.page_pipe().lend(connection_.socket(), payload);
    if (!result) return write_now({}, payload, 0);
    if (*result == std::ssize(payload)) reactor_.counters().lent_sends += 1;
    account_write(*result, 0, payload.size());
  }

  void write_now(std::span<const std::byte> buffered, std::span<const std::byte> large, int flags) {
    account_write(connection_.write(buffered, large, flags), buffered.size(), large.size());
  }

  void account_write(ssize_t result, std::size_t buffered, std::size_t large) {
    if (result < 0) return would_block(-result) ? wait_for_room() : fail(static_cast<int>(-result));
    const auto written = static_cast<std::size_t>(result);
    if (written < buffered + large) wait_for_room();
    consume_output(std::min(written, buffered));
    if (written > buffered) advance_large(written - buffered);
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
    while (connection_ && large_sent_ > 0 && large_.front().pins == 0 && large_.front().loan == 0) {
      --large_sent_;
      ++large_retired_;
      handler_.on_sent(large_.pop().token);
    }
  }

  void drop_zero_copy(std::string_view reason) {
    if (std::exchange(zero_copy_dropped_, true)) return;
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
      if (std::exchange(zero_copy_paused_until_, Clock::now() + memlock_pause) == TimePoint()) {
        reactor_.counters().zero_copy_dropped += 1;
        log_debug("a connection pauses its zero-copy sends whenever the memlock limit refuses one");
      }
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

  // Settling loans, in both directions.

  [[nodiscard]] bool has_open_loan() const {
    for (std::size_t index = 0; index < large_.size(); ++index) {
      if (large_[index].loan != 0) return true;
    }
    return false;
  }

  void on_loans(std::uint64_t taken, std::uint64_t vouched) {
    for (std::size_t index = 0; index < large_sent_; ++index) {
      LargePayload& payload = large_[index];
      if (payload.loan == 0 || payload.loan > taken) continue;
      loans_vouched_ = std::exchange(payload.loan, 0);
      has_news_of_loans_ = true;
    }
    vouched_to_us_ = vouched;
    retire_large();
    release_placed();
  }

  void release_placed() {
    while (connection_ && !placed_.empty() && placed_.front().loan <= vouched_to_us_) {
      handler_.on_placed(placed_.pop().header);
    }
  }

  // Receiving. One call makes one pass, so that what it produced is sent on while it is in cache.

  void read() {
    const std::uint64_t before = arrivals_;
    read_once();
    // Last, so that the news shares a packet with whatever the handler sends in turn.
    if (has_news_of_loans_) flush_.schedule();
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
      if (skipped_ > 0) {
        const std::size_t bytes = std::min(skipped_, rest.size());
        skipped_ -= bytes;
        rest = rest.subspan(bytes);
        continue;
      }
      if (const auto valid = check_header_start(rest); !valid) return fail(valid.error());
      if (rest.size() < sizeof(FrameHeader)) break;
      FrameHeader header;
      std::memcpy(&header, rest.data(), sizeof(header));
      const auto payload = rest.subspan(sizeof(header));
      if (header.lent && (!is_link_ || header.length < lending_threshold)) {
        return fail(Error{ErrorCode::protocol, "a frame was lent that cannot be"});
      }
      if (is_link_ && header.kind == FrameKind::loans && header.length == 0) {
        rest = payload;
        on_loans(header.call, header.digest);
      } else if (header.length <= payload.size()) {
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
    placing_ = {header, header.lent ? ++loans_received_ : 0};
    if (handler_.ignores(header)) {
      skipped_ = header.length - start.size();
      return;
    }
    std::byte* place = handler_.place(header);
    if (!connection_) return;
    if (place == nullptr) {
      return fail(make_error(ErrorCode::protocol, "a frame of {} bytes was refused",
                             std::size_t{header.length}));
    }
    std::memcpy(place, start.data(), start.size());
    unplaced_ = std::span(place, header.length).subspan(start.size());
  }

  void read_large() {
    // A lent payload is usually all there, and a turn of the ring would only delay its settling.
    if (unplaced_.size() >= offload_threshold && can_offload() && placing_.loan == 0) {
      watch_.want(POLLIN, false);
      return submit(Transfer::Kind::receive, unplaced_, 0);
    }
    advance_unplaced(connection_.read(unplaced_));
  }

  void advance_unplaced(ssize_t result) {
    if (!account_read(result)) return;
    unplaced_ = unplaced_.subspan(static_cast<std::size_t>(result));
    if (!unplaced_.empty()) return;
    if (placing_.header.acknowledge_now) enable_tcp_option(connection_.socket(), TCP_QUICKACK);
    if (placing_.loan != 0) {
      loans_taken_ = placing_.loan;
      has_news_of_loans_ = true;
    }
    placed_.push(placing_);
    release_placed();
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
  const bool is_link_;
  const ZeroCopy zero_copy_;
  bool zero_copy_dropped_ = false;
  TimePoint zero_copy_paused_until_;
  Watch watch_;
  Deferred flush_;
  Timer resume_;  // For what TLS has read ahead.
  unsigned transfers_ = 0;

  std::vector<std::byte> output_;
  std::uint64_t output_start_ = 0;
  std::size_t output_sent_ = 0;
  Fifo<LargePayload> large_;
  std::size_t large_sent_ = 0;  // How many at the front of `large_` only wait to be let go.
  std::uint64_t large_retired_ = 0;
  bool write_blocked_ = false;
  bool sending_ = false;
  bool is_held_ = false;

  std::array<std::byte, max_copied_bytes + 8 * sizeof(FrameHeader)> input_;
  std::size_t input_size_ = 0;
  Placement placing_;
  std::span<std::byte> unplaced_;
  std::size_t skipped_ = 0;  // What is still to come of a payload that nobody wants.
  Fifo<Placement> placed_;   // The first waits until the sender has vouched for it.

  std::uint64_t loans_made_ = 0;
  std::uint64_t loans_vouched_ = 0;
  std::uint64_t loans_received_ = 0;
  std::uint64_t loans_taken_ = 0;
  std::uint64_t vouched_to_us_ = 0;
  bool has_news_of_loans_ = false;
};

}  // namespace

void CloseStream::operator()(Stream* stream) const {
  stream->close();
  stream->reactor_.retire(std::unique_ptr<Stream>(stream));
}

StreamPtr make_tcp_stream(Reactor& reactor, Connection connection, StreamHandler& handler,
                          std::optional<ZeroCopy> zero_copy) {
  return StreamPtr(new TcpStream(reactor, std::move(connection), handler, zero_copy));
}

}  // namespace ferrule
