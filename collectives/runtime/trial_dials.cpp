#include "collectives/runtime/trial_dials.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "engine/base/diagnostics.h"
#include "engine/link/link_hello.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

/// A host that has not answered by then drops our packets. TCP has sent its SYN twice.
constexpr Duration longest_connect = 1500ms;
/// A round trip that seems long is timed so often, since one packet may have waited in a queue.
constexpr int echoes_of_a_long_trip = 3;
constexpr std::uint64_t certainly_short_us = 300;
constexpr Duration probe_allowance = 4s;
/// A stream that had this much on the way may have been held back by its window, and not the path.
constexpr std::uint64_t one_streams_bytes = 1280 * kib;
constexpr std::size_t streams_of_a_wide_probe = 8;
/// More than a master has one peer take part in at once.
constexpr std::size_t max_trials = 256;

}  // namespace

TrialDials::TrialDials(Reactor& reactor, SecretPtr secret, Duration peer_timeout, Callback callback)
    : reactor_(reactor),
      secret_(std::move(secret)),
      peer_timeout_(peer_timeout),
      callback_(std::move(callback)) {}

void TrialDials::start(const TrialDial& request, const std::string& address, bool tries_backup) {
  dials_.remove_if(std::mem_fn(&Dial::ended));
  if (dials_.size() >= max_trials) return callback_({.id = request.id, .fault = "too many trials"});
  std::vector addresses{address};
  if (tries_backup && !request.target.backup_address.empty()) {
    addresses.push_back(request.target.backup_address);
  }
  dials_.emplace_back(
      *this, request, addresses, [this, request, addresses](const TrialResult& result) {
        const bool is_narrow =
            result.bytes_per_second * result.round_trip_us / 1'000'000 >= one_streams_bytes;
        is_narrow ? widen(request, addresses, result) : callback_(result);
      });
}

/// Measures the rate again, as the sum of several streams.
void TrialDials::widen(const TrialDial& request, std::span<const std::string> addresses,
                       const TrialResult& narrow) {
  const auto rates = std::make_shared<std::vector<std::uint64_t>>();
  for (std::size_t stream = 0; stream < streams_of_a_wide_probe; ++stream) {
    dials_.emplace_back(*this, request, addresses, [this, rates, narrow](const TrialResult& one) {
      rates->push_back(one.bytes_per_second);
      if (rates->size() < streams_of_a_wide_probe) return;
      callback_({narrow.id, narrow.round_trip_us,
                 std::max(narrow.bytes_per_second, std::reduce(rates->begin(), rates->end()))});
    });
  }
}

void TrialDials::echo(Connection connection) {
  echoes_.remove_if(std::mem_fn(&Echo::ended));
  if (echoes_.size() == max_trials) echoes_.pop_front();
  echoes_.emplace_back(reactor_, std::move(connection));
}

void TrialDials::stop() {
  dials_.clear();
  echoes_.clear();
}

TrialDials::Echo::Echo(Reactor& reactor, Connection connection)
    : stream_(make_tcp_stream(reactor, std::move(connection), *this)) {}

std::byte* TrialDials::Echo::place(const FrameHeader& header) {
  sink_.resize(probe_frame_bytes);
  return header.length <= sink_.size() ? sink_.data() : nullptr;
}

void TrialDials::Echo::on_frame(const FrameHeader& header, std::span<const std::byte>) {
  if (stream_->backlog_bytes() > probe_frame_bytes) return stream_.reset();
  stream_->send({.kind = FrameKind::probe_echo, .tag = header.length}, nullptr, 0);
}

TrialDials::Dial::Dial(TrialDials& owner, const TrialDial& request,
                       std::span<const std::string> addresses, Callback done)
    : owner_(owner),
      done_(std::move(done)),
      target_(request.target.id),
      measures_rate_(request.measures_rate),
      result_{request.id},
      give_up_at_(Clock::now() + owner.peer_timeout_),
      timer_(owner.reactor_, [this] { on_timer(); }) {
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    dialers_.at(index) = std::make_unique<Dialer>(
        owner.reactor_, Route{addresses[index]}, owner.secret_,
        [this, index](Result<Connection> connection) { on_dialled(index, std::move(connection)); });
  }
  timer_.fire_by(Clock::now() + std::min(longest_connect, owner.peer_timeout_ / 2));
}

void TrialDials::Dial::on_dialled(std::size_t index, Result<Connection> connection) {
  dialers_.at(index).reset();
  if (!connection) return dialers_.at(1 - index) ? void() : end(connection.error().message);
  dialers_ = {};
  connection->write(bytes_of(with_check({.kind = FrameKind::trial_hello, .digest = target_})));
  stream_ = make_tcp_stream(owner_.reactor_, std::move(*connection), *this);
  send(0);
}

/// A host that has answered has an open port, so its process gets longer: it may only be busy.
void TrialDials::Dial::on_timer() {
  const bool is_open = stream_ || std::ranges::any_of(dialers_, [](const auto& dialer) {
                         return dialer && dialer->has_connected();
                       });
  if (is_open && Clock::now() < give_up_at_) return timer_.fire_by(give_up_at_);
  end("no answer");
}

void TrialDials::Dial::send(std::size_t bytes) {
  static const std::array<std::byte, probe_frame_bytes> zeros{};
  FrameHeader header{.kind = FrameKind::probe};
  header.length = bytes;
  stream_->send(header, zeros.data(), 0);
}

void TrialDials::Dial::on_frame(const FrameHeader& header, std::span<const std::byte>) {
  if (header.kind != FrameKind::probe_echo) return end("another program answered");
  if (probe_) {
    probe_->on_echo(header.tag, Clock::now());
    result_.bytes_per_second = probe_->rate().value_or(0);
    if (probe_->rate()) return end({});
  } else {
    // The kernel's figure leaves out the time in which either process waited for a core.
    std::vector<Gauge> gauges;
    stream_->read_gauges(gauges);
    result_.round_trip_us = std::max<std::int64_t>(gauges.front().least_round_trip.count(), 1);
    if (!measures_rate_) {
      const bool is_sure =
          result_.round_trip_us < certainly_short_us || ++echoes_ == echoes_of_a_long_trip;
      return is_sure ? end({}) : send(0);
    }
    probe_.emplace();
    give_up_at_ = Clock::now() + probe_allowance;
    timer_.fire_by(give_up_at_);
  }
  while (const auto bytes = probe_->next_frame(Clock::now())) send(*bytes);
}

/// A peer hangs up on a hello that is meant for another.
void TrialDials::Dial::on_closed(const Error& cause) {
  end(fmt::format("{}, so another host or program may have that address", cause.message));
}

void TrialDials::Dial::end(const std::string& fault) {
  ended_ = true;
  timer_.cancel();
  dialers_ = {};
  stream_.reset();
  if (result_.round_trip_us == 0) result_.fault = fault;
  done_(result_);
}

}  // namespace ferrule
