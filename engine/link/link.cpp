#include "engine/link/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

/// A NAT or a firewall forgets a flow that is idle for a few minutes. The kernel's probes prevent
/// that without waking anybody, and end a connection that does not answer them for `timeout`.
void keep_alive(const Descriptor& socket, Duration timeout) {
  using std::chrono::seconds;
  const seconds interval =
      std::clamp(std::chrono::floor<seconds>(timeout / 5), seconds(1), seconds(60));
  const auto set = [&](int level, int option, std::int64_t value) {
    const auto number = static_cast<int>(value);
    ::setsockopt(socket.get(), level, option, &number, sizeof(number));
  };
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval.count());
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval.count());
  set(IPPROTO_TCP, TCP_KEEPCNT, std::clamp<std::int64_t>(timeout / interval + 1, 5, 127));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

}  // namespace

Link::Link(Reactor& reactor, SlotPool& slots, LinkTarget target, LinkHandler& handler)
    : reactor_(reactor),
      slots_(slots),
      target_(std::move(target)),
      handler_(handler),
      racer_(
          reactor, target_.routes,
          {[this](Connection connection, Path path) { on_connection(std::move(connection), path); },
           // A knock that fails is no error: the other peer usually dials of its own accord.
           [this](const Error& cause) {
             if (target_.we_dial) on_closed(cause);
           }}) {}

void Link::open(bool expect_direct) {
  if (std::exchange(opened_, true)) return;
  if (target_.we_dial && target_.local_address) {
    auto shared = dial_locally();
    log_debug("the link to rank {} uses {}", target_.rank,
              shared ? "shared memory" : "TCP: " + shared.error().message);
    if (shared) return begin(std::move(*shared));
  }
  racer_.open(expect_direct);
}

Result<StreamPtr> Link::dial_locally() {
  auto socket = connect_to(*target_.local_address);
  if (!socket) return socket.error();
  // Our own user can read the secret anyway. Any other must show it.
  if (target_.routes.secret && !is_same_user(*socket)) {
    return Error{ErrorCode::unreachable, "it runs as another user"};
  }
  return dial_shared_stream(reactor_, std::move(*socket), with_check(target_.hello), *this);
}

void Link::on_connection(Connection connection, Path path) {
  HelloTerms terms = HelloTerms::of(target_.hello);
  const bool is_long = target_.streams == 0 && !local_address(connection.socket()).is_loopback() &&
                       read_gauge(connection.socket()).least_round_trip >= long_round_trip;
  terms.bundled = bundle_ != nullptr || is_long || target_.streams > 1 || target_.checksums ||
                  racer_.has_backup();
  terms.backup = path == Path::backup;
  terms.relayed = racer_.relayed();
  // A relay does not look at what it passes on.
  terms.clear = target_.allows_clear_data && !terms.relayed;
  FrameHeader hello = target_.hello;
  hello.wave = std::bit_cast<std::uint32_t>(terms);
  // It fits a fresh connection, and a failure shows at the next read.
  connection.write(bytes_of(with_check(hello)));
  if (target_.we_dial) adopt(std::move(connection), terms);
}

void Link::accept(Greeting greeting) {
  const HelloTerms terms = HelloTerms::of(greeting.hello);
  if (target_.we_dial) return open(!terms.relayed && !terms.backup);
  if (failed_ || (stream_ && !(bundle_ != nullptr && terms.bundled))) return;
  if (terms.clear && !target_.allows_clear_data) return;
  opened_ = true;
  racer_.stop();
  if (!greeting.attached) return adopt(std::move(greeting.connection), terms);
  auto shared =
      accept_shared_stream(reactor_, greeting.connection.release(), greeting.attached, *this);
  shared ? begin(std::move(*shared)) : on_closed(shared.error());
}

void Link::adopt(Connection connection, HelloTerms terms) {
  keep_alive(connection.socket(), target_.timeout);
  if (terms.clear) connection.go_clear();
  if (bundle_ != nullptr) return bundle_->add(std::move(connection), terms.path());
  relayed_ = terms.relayed;
  if (relayed_) log_debug("the link to rank {} goes through a relay", target_.rank);
  if (!terms.bundled)
    return begin(make_tcp_stream(reactor_, std::move(connection), *this, target_.zero_copy));
  BundleOptions options{target_.rank, target_.checksums, target_.streams,
                        target_.affordable_streams, racer_.has_backup()};
  if (target_.we_dial)
    options.dial = [this](Path path, std::size_t count) { racer_.dial(path, count); };
  bundle_ =
      new Bundle(reactor_, slots_, std::move(options), std::move(connection), terms.path(), *this);
  begin(StreamPtr(bundle_));
}

void Link::begin(StreamPtr stream) {
  stream_ = std::move(stream);
  // All go out before any is reported, so that what the handler sends in turn stays behind them.
  std::vector<std::uint64_t> copied;
  for (const Queued& frame : std::exchange(queued_, {})) {
    if (stream_->send(frame.header, frame.payload, frame.token) && frame.header.length > 0) {
      copied.push_back(frame.token);
    }
  }
  for (const std::uint64_t token : copied) handler_.on_sent(token);
}

bool Link::send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) {
  open();
  if (failed_) return false;
  if (stream_) return stream_->send(header, payload, token);
  queued_.push_back({header, payload, token});
  return header.length == 0;
}

void Link::read_gauges(std::vector<Gauge>& gauges) const {
  if (stream_) stream_->read_gauges(gauges);
}

void Link::check_alive(int patience, Duration interval) {
  if (!opened_ || failed_) return;
  const std::uint64_t arrivals = stream_ ? stream_->arrivals() : 0;
  if (std::exchange(arrivals_seen_, arrivals) != arrivals) {
    silent_checks_ = 0;
  } else if (++silent_checks_ > patience) {
    return on_closed(make_error(ErrorCode::timeout, "nothing arrived for {:g} s",
                                to_seconds(patience * interval)));
  }
  // Nothing answers a knock but the call back, so a lost one shows only here.
  if (!target_.we_dial && !stream_ && !racer_.is_dialling()) racer_.open(true);
  send({.kind = FrameKind::ping});
}

void Link::on_frame(const FrameHeader& header, std::span<const std::byte> payload) {
  if (header.kind == FrameKind::ping) {
    // Anything that is queued serves as an answer, and a peer that never reads must not grow it.
    if (stream_->backlog_bytes() == 0) send({.kind = FrameKind::pong});
  } else if (header.kind != FrameKind::pong) {
    handler_.on_frame(target_.rank, header, payload);
  }
}

std::byte* Link::place(const FrameHeader& header) { return handler_.place(target_.rank, header); }

void Link::on_placed(const FrameHeader& header) { handler_.on_placed(target_.rank, header); }

void Link::on_sent(std::uint64_t token) { handler_.on_sent(token); }

void Link::on_closed(const Error& cause) {
  failed_ = true;
  racer_.stop();
  bundle_ = nullptr;
  stream_.reset();
  handler_.on_link_failed(target_.rank, cause);
}

}  // namespace ferrule
