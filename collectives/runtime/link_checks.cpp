#include "collectives/runtime/link_checks.h"

#include <algorithm>
#include <array>

#include "engine/base/diagnostics.h"
#include "engine/base/memory.h"
#include "engine/link/link_hello.h"

namespace ferrule {
namespace {

/// The most that a check has on the way. It starts with less, so as not to clog a slow link.
constexpr std::uint64_t max_window_bytes = 1 * mib;

constexpr std::array<std::byte, max_copied_bytes> zeros{};

Duration patience_of(const Inquiry& inquiry) {
  return std::chrono::milliseconds(inquiry.patience_ms);
}

}  // namespace

LinkChecks::LinkChecks(Reactor& reactor, SecretPtr secret, SendKnock send_knock, Callback callback)
    : reactor_(reactor),
      secret_(std::move(secret)),
      send_knock_(std::move(send_knock)),
      callback_(std::move(callback)),
      timer_(reactor, [this] { report(); }) {}

void LinkChecks::start(const Epoch& epoch, int rank, const Inquiry& inquiry) {
  checks_.clear();
  timer_.cancel();
  inquiry_ = inquiry;
  own_fault_ = {};
  for (const std::uint32_t other : inquiry.ranks) {
    if (other >= epoch.members.size() || std::cmp_equal(other, rank)) continue;
    const Member& member = epoch.members[other];
    // No relay but the one that the pair cannot do without: the master asks about this pair alone.
    const Way way = epoch.planned_way(rank, static_cast<int>(other));
    if (!way.is_relayed() && !epoch.can_dial(rank, static_cast<int>(other))) continue;
    const bool has_backup = !way.is_relayed() && !epoch.members[rank].backup_address.empty();
    Routes routes{.direct = route_along(epoch, way, static_cast<int>(other)),
                  .backup = has_backup ? member.backup_address : "",
                  .head_start = patience_of(inquiry) / 4,
                  .secret = secret_,
                  .knock = [this, other](PeerId relay, std::uint32_t ticket) {
                    send_knock_({inquiry_.epoch, other, 0, ticket, relay});
                  }};
    checks_.emplace_back(*this, other, std::move(routes),
                         with_check({.kind = FrameKind::check_hello,
                                     .call = epoch.id,
                                     .digest = member.id,
                                     .tag = static_cast<std::uint32_t>(rank)}));
  }
  running_ = checks_.size();
  timer_.fire_by(Clock::now() + (running_ > 0 ? patience_of(inquiry) : Duration{}));
}

void LinkChecks::echo(Connection connection) {
  echoes_.remove_if(std::mem_fn(&Echo::ended));
  if (echoes_.size() == 2 * max_inquiry_peers) echoes_.pop_front();
  echoes_.emplace_back(reactor_, std::move(connection));
}

void LinkChecks::stop() {
  timer_.cancel();
  checks_.clear();
  echoes_.clear();
}

void LinkChecks::report() {
  Findings findings{inquiry_.epoch, {}};
  for (const Check& check : checks_) {
    log_debug("the check of the link to rank {} {}", check.rank,
              check.passed() ? "passes" : "fails");
    if (check.passed()) findings.passed.push_back(check.rank);
  }
  checks_.clear();
  own_fault_ ? callback_(findings) : callback_(own_fault_.error());
}

LinkChecks::Echo::Echo(Reactor& reactor, Connection connection)
    : stream_(make_tcp_stream(reactor, std::move(connection), *this)) {}

void LinkChecks::Echo::on_frame(const FrameHeader& header, std::span<const std::byte> payload) {
  if (payload.size() > max_copied_bytes || stream_->backlog_bytes() > 2 * max_window_bytes) {
    return stream_.reset();
  }
  stream_->send(header, payload.data(), 0);
}

LinkChecks::Check::Check(LinkChecks& owner, std::uint32_t other, Routes routes,
                         const FrameHeader& hello)
    : rank(other),
      owner_(owner),
      racer_(owner.reactor_, std::move(routes),
             {[this, hello](Connection connection, Path) {
                connection.write(bytes_of(hello));
                stream_ = make_tcp_stream(owner_.reactor_, std::move(connection), *this);
                send_more();
              },
              [this](const Error& cause) { end(cause); }}) {
  racer_.open(true);
}

bool LinkChecks::Check::passed() const {
  if (echoed_bytes_ < least_check_bytes) return false;
  return echoed_bytes_ >= owner_.inquiry_.bytes ||
         (stream_ && Clock::now() - echoed_at_ < patience_of(owner_.inquiry_) / 2);
}

void LinkChecks::Check::send_more() {
  const std::uint64_t window = std::clamp(echoed_bytes_, least_check_bytes, max_window_bytes);
  for (; sent_bytes_ < std::min(owner_.inquiry_.bytes, echoed_bytes_ + window);
       sent_bytes_ += zeros.size()) {
    stream_->send({.kind = FrameKind::probe, .length = zeros.size()}, zeros.data(), 0);
  }
}

void LinkChecks::Check::on_frame(const FrameHeader&, std::span<const std::byte> payload) {
  if (!std::equal(payload.begin(), payload.end(), zeros.begin(), zeros.end())) {
    return end(Error{ErrorCode::protocol, "its bytes came back changed"});
  }
  echoed_bytes_ += payload.size();
  echoed_at_ = Clock::now();
  echoed_bytes_ < owner_.inquiry_.bytes ? send_more() : end({});
}

void LinkChecks::Check::end(const Result<void>& outcome) {
  stream_.reset();
  if (!outcome && outcome.error().code == ErrorCode::system) owner_.own_fault_ = outcome;
  if (--owner_.running_ == 0) owner_.timer_.fire_by(Clock::now());
}

}  // namespace ferrule
