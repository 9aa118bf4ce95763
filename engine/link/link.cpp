#include "engine/link/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

/// As many as `FrameHeader::generation` can tell apart.
constexpr std::uint64_t generations = 8;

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
             if (target_.we_dial) fail(cause);
           }}) {}

void Link::open(bool expect_direct) {
  if (std::exchange(opened_, true)) return;
  if (target_.we_dial && target_.local_address) {
    auto shared = dial_locally();
    log_debug("the link to rank {} uses {}", target_.rank,
              shared ? "shared memory" : "TCP: " + shared.error().message);
    if (shared) return begin(std::move(*shared));
  }
  dial_or_knock(expect_direct);
}

void Link::dial_or_knock(bool expect_direct) {
  target_.knocks_by_master ? target_.routes.knock(0, 0) : racer_.open(expect_direct);
}

std::optional<Duration> Link::lending_patience() const {
  return target_.zero_copy == ZeroCopy::never ? std::nullopt : std::optional(target_.timeout);
}

Result<StreamPtr> Link::dial_locally() {
  auto socket = connect_to(*target_.local_address);
  if (!socket) return socket.error();
  // Our own user can read the secret anyway. Any other must show it.
  if (target_.routes.secret && !is_same_user(*socket)) {
    return Error{ErrorCode::unreachable, "it runs as another user"};
  }
  return dial_shared_stream(reactor_, std::move(*socket), with_check(target_.hello), *this,
                            lending_patience());
}

void Link::on_connection(Connection connection, Path path) {
  HelloTerms terms = HelloTerms::of(target_.hello);
  const bool is_long = target_.streams == 0 && !local_address(connection.socket()).is_loopback() &&
                       read_gauge(connection.socket()).least_round_trip >= long_round_trip;
  terms.bundled = bundle_ != nullptr || is_long || target_.streams > 1 || target_.checksums ||
                  racer_.has_backup();
  terms.kept = epochs_outlived_ > 0;
  terms.backup = path == Path::backup;
  terms.relayed = racer_.relayed();
  // `encrypt = false` trusts the network between the two, which says nothing of a relay's.
  terms.clear = target_.allows_clear_data && !terms.relayed;
  FrameHeader hello = target_.hello;
  hello.wave = std::bit_cast<std::uint32_t>(terms);
  // It fits a fresh connection, and a failure shows at the next read.
  connection.write(bytes_of(with_check(hello)));
  if (target_.we_dial) adopt(std::move(connection), terms);
}

void Link::accept(Greeting greeting) {
  const HelloTerms terms = HelloTerms::of(greeting.hello);
  // The other end would neither knock nor start afresh if it still had the old stream.
  if (phase_ == Phase::awaiting && !terms.kept) discard_stream();
  if (terms.kept && epochs_outlived_ == 0) return open();
  if (target_.we_dial) return open(!terms.relayed && !terms.backup);
  if (!terms.kept && epochs_outlived_ > 0) {
    return fail({ErrorCode::unreachable, "the other end has lost its connection"});
  }
  if (failed_ || (stream_ && !(bundle_ != nullptr && terms.bundled))) return;
  if (terms.clear && !target_.allows_clear_data) return;
  opened_ = true;
  racer_.stop();
  if (!greeting.attached) return adopt(std::move(greeting.connection), terms);
  auto shared = accept_shared_stream(reactor_, greeting.connection.release(), greeting.attached,
                                     *this, lending_patience());
  shared ? begin(std::move(*shared)) : fail(shared.error());
}

void Link::on_knock() {
  if (!target_.we_dial) return;
  if (phase_ == Phase::awaiting) discard_stream();
  open();
}

void Link::adopt(Connection connection, HelloTerms terms) {
  keep_alive(connection.socket(), target_.timeout);
  if (terms.clear) connection.go_clear();
  if (bundle_ != nullptr) return bundle_->add(std::move(connection), terms.path());
  relayed_ = terms.relayed;
  if (relayed_) log_debug("the link to rank {} goes through a relay", target_.rank);
  if (!terms.bundled)
    return begin(make_tcp_stream(reactor_, std::move(connection), *this, target_.zero_copy));
  BundleOptions options{
      target_.rank,        target_.checksums, target_.streams,  target_.affordable_streams,
      racer_.has_backup(), !relayed_,         target_.sprinters};
  if (target_.we_dial)
    options.dial = [this](Path path, std::size_t count) { racer_.dial(path, count); };
  bundle_ =
      new Bundle(reactor_, slots_, std::move(options), std::move(connection), terms.path(), *this);
  begin(StreamPtr(bundle_));
}

void Link::begin(StreamPtr stream) {
  stream_ = std::move(stream);
  send_queued();
}

void Link::send_queued() {
  phase_ = Phase::current;
  // All go out before any is reported, so that what the handler sends in turn stays behind them.
  std::vector<std::uint64_t> copied;
  for (const Queued& frame : std::exchange(queued_, {})) {
    if (send(frame.header, frame.payload, frame.token) && frame.header.length > 0) {
      copied.push_back(frame.token);
    }
  }
  for (const std::uint64_t token : copied) handler_.on_sent(token);
}

bool Link::send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) {
  open();
  if (failed_) return false;
  if (stream_ && phase_ == Phase::current) {
    FrameHeader stamped = header;
    stamped.generation = epochs_outlived_ % generations;
    return stream_->send(stamped, payload, token);
  }
  queued_.push_back({header, payload, token});
  return header.length == 0;
}

bool Link::suspend() noexcept try {
  // A path that has begun to stall would cost the next epoch a whole timeout.
  const bool is_sound = stream_ && phase_ == Phase::current && !unproven() && silent_checks_ <= 1;
  if (!is_sound || relayed_ || !stream_->let_go()) return false;
  racer_.stop();
  phase_ = Phase::suspended;
  ++epochs_outlived_;
  gauges_at_start_.clear();
  stream_->read_gauges(gauges_at_start_);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void Link::carry_over(LinkTarget target) {
  target_ = std::move(target);
  racer_.reroute(target_.routes);
  silent_checks_ = 0;
  if (!stream_) return;
  if (bundle_ != nullptr) bundle_->rename(target_.rank);
  phase_ = Phase::awaiting;
  stream_->send({.kind = FrameKind::new_epoch, .call = target_.hello.call}, nullptr, 0);
  if (their_epoch_ == target_.hello.call) meet();
}

void Link::meet() {
  reactor_.counters().kept_links += 1;
  if (bundle_ != nullptr) bundle_->carry_on();
  send_queued();
}

void Link::discard_stream() {
  racer_.stop();
  bundle_ = nullptr;
  stream_.reset();
  opened_ = false;
  phase_ = Phase::current;
  epochs_outlived_ = their_epoch_ = arrivals_seen_ = 0;
  gauges_at_start_.clear();
}

void Link::read_gauges(std::vector<Gauge>& gauges) const {
  const std::size_t first = gauges.size();
  if (stream_) stream_->read_gauges(gauges);
  const auto deduct = [](auto& total, auto earlier) { total -= std::min(total, earlier); };
  for (Gauge& gauge : std::span(gauges).subspan(first)) {
    for (const Gauge& start : gauges_at_start_) {
      if (start.stream != gauge.stream) continue;
      deduct(gauge.bytes_sent, start.bytes_sent);
      deduct(gauge.bytes_received, start.bytes_received);
      deduct(gauge.retransmissions, start.retransmissions);
    }
  }
}

void Link::check_alive(int patience, Duration interval) {
  if (!opened_ || failed_) return;
  const std::uint64_t arrivals = stream_ ? stream_->arrivals() : 0;
  if (std::exchange(arrivals_seen_, arrivals) != arrivals) {
    silent_checks_ = 0;
  } else if (++silent_checks_ > patience) {
    return fail(make_error(ErrorCode::timeout, "nothing arrived for {:g} s",
                           to_seconds(patience * interval)));
  }
  // The other end may have closed the link because its path has stalled, which then hides that too.
  if (phase_ == Phase::awaiting) return silent_checks_ > 1 ? start_afresh() : void();
  // Nothing answers a knock but the call back, so a lost one shows only here.
  if (!target_.we_dial && !stream_ && !racer_.is_dialling()) dial_or_knock(true);
  send({.kind = FrameKind::ping});
}

bool Link::ignores(const FrameHeader& header) const {
  return phase_ == Phase::suspended || header.generation != epochs_outlived_ % generations;
}

void Link::on_frame(const FrameHeader& header, std::span<const std::byte> payload) {
  const bool announces = header.kind == FrameKind::new_epoch;
  if (announces) their_epoch_ = header.call;
  // In a bundle, the first slice of an epoch can overtake its announcement.
  if (phase_ == Phase::awaiting &&
      (their_epoch_ == target_.hello.call || !(announces || ignores(header)))) {
    meet();
  }
  if (announces || ignores(header)) return;
  if (header.kind == FrameKind::ping) {
    // Anything that is queued serves as an answer, and a peer that never reads must not grow it.
    if (stream_->backlog_bytes() == 0) send({.kind = FrameKind::pong});
  } else if (header.kind != FrameKind::pong) {
    handler_.on_frame(target_.rank, header, payload);
  }
}

std::byte* Link::place(const FrameHeader& header) { return handler_.place(target_.rank, header); }

void Link::on_placed(const FrameHeader& header) { handler_.on_placed(target_.rank, header); }

void Link::on_remote(const FrameHeader& header, const RemotePayload& payload) {
  if (!ignores(header)) handler_.on_remote(target_.rank, header, payload);
}

void Link::on_sent(std::uint64_t token) { handler_.on_sent(token); }

void Link::on_closed(const Error& cause) {
  phase_ == Phase::current ? fail(cause) : start_afresh();
}

/// The other end has not kept the link, and nothing of this epoch was sent on it.
void Link::start_afresh() {
  const bool is_needed = phase_ == Phase::awaiting && (target_.opens_at_once || !queued_.empty());
  discard_stream();
  if (is_needed) return open();
  silent_checks_ = 0;
}

void Link::fail(const Error& cause) {
  discard_stream();
  opened_ = failed_ = true;
  handler_.on_link_failed(target_.rank, cause);
}

}  // namespace ferrule
