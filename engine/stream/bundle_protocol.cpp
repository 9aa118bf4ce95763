#include "engine/stream/bundle_protocol.h"

#include <algorithm>
#include <utility>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

constexpr int ticks_after_last_frame = 4;
constexpr int max_ticks_without_carrier = 20;

}  // namespace

BundleProtocol::BundleProtocol(BundleOptions options, Path path, Duration round_trip, BundleIo& io,
                               StreamHandler& handler, Counters& counters)
    : io_(io),
      handler_(handler),
      corrupt_frames_(counters.corrupt_frames),
      retransmitter_(counters.resent_frames),
      chooser_(std::move(options), path, round_trip, counters.failovers) {}

void BundleProtocol::add(std::unique_ptr<CarrierIo> stream, Path path) {
  chooser_.add(std::move(stream), path);
  wake();
  io_.schedule_flush();
}

bool BundleProtocol::let_go() {
  if (closed_ || chooser_.carriers().empty() || retransmitter_.has_disowned_frames()) return false;
  for (Carrier& carrier : chooser_.carriers()) {
    if (!carrier.stream->let_go()) return false;
    PathChooser::on_bulk_written(carrier);
  }
  retransmitter_.disown_bulk();
  chooser_.on_drained();
  may_be_closed_ = true;
  return true;
}

void BundleProtocol::close() {
  closed_ = true;
  io_.cancel_tick();
  for (const Carrier& carrier : chooser_.carriers()) {
    // It is null only if `drop` ran out of memory.
    if (carrier.stream) carrier.stream->close(true);
  }
}

void BundleProtocol::fail(const Error& cause) {
  close();
  handler_.on_closed(cause);
}

std::size_t BundleProtocol::backlog_bytes() const {
  std::size_t bytes = retransmitter_.waiting_bytes();
  for (const Carrier& carrier : chooser_.carriers()) bytes += carrier.stream->backlog_bytes();
  return bytes;
}

void BundleProtocol::read_gauges(std::vector<Gauge>& gauges) const {
  for (const Carrier& carrier : chooser_.carriers()) {
    gauges.push_back(carrier.stream->gauge());
    gauges.back().stream = carrier.number;
    gauges.back().path = carrier.path;
  }
}

// Sending.

bool BundleProtocol::send(const FrameHeader& header, const std::byte* payload,
                          std::uint64_t token) {
  if (closed_) return true;
  wake();
  io_.schedule_flush();
  const bool copied = retransmitter_.queue(header, payload, token);
  if (!copied) chooser_.on_bulk_queued(header.length);
  return copied;
}

void BundleProtocol::flush() {
  Carrier* oldest = closed_ ? nullptr : chooser_.carrier_for_ordered();
  if (oldest == nullptr) return;
  while (const auto frame = retransmitter_.next_ordered(*oldest)) send_on_carrier(*frame);

  while (retransmitter_.bulk_waits()) {
    Carrier* carrier = chooser_.carrier_for_bulk();
    if (carrier == nullptr) return;
    const Retransmitter::Outgoing frame = retransmitter_.next_bulk(*carrier);
    chooser_.on_bulk_sent(*carrier, frame.header.length);
    send_on_carrier(frame);
  }
}

Envelope BundleProtocol::envelope(Envelope::Content content, std::uint64_t number) const {
  return {content, number, retransmitter_.ordered_taken(),
          static_cast<std::uint8_t>(chooser_.streams_wanted()), retransmitter_.busy()};
}

void BundleProtocol::send_on_carrier(const Retransmitter::Outgoing& frame) {
  frame.carrier.stream->send(envelope(frame.content, frame.number), frame.header, frame.payload);
}

void BundleProtocol::on_written(std::uint64_t number) {
  PathChooser::on_bulk_written(retransmitter_.on_written(number));
  io_.schedule_flush();
  release_if_done(number);
}

void BundleProtocol::on_delivered(std::uint64_t number) {
  const auto delivery = retransmitter_.on_delivered(number);
  if (!delivery) return;
  chooser_.on_bulk_delivered(delivery->carrier, delivery->bytes);
  io_.schedule_flush();
  release_if_done(number);
}

void BundleProtocol::release_if_done(std::uint64_t number) {
  if (const auto token = retransmitter_.release(number)) handler_.on_sent(*token);
}

// Receiving.

void BundleProtocol::on_envelope(const Envelope& envelope, const FrameHeader& header,
                                 std::span<const std::byte> payload) {
  if (envelope.busy) wake();
  retransmitter_.on_acknowledged(envelope.ordered_taken);
  chooser_.on_streams_wanted(envelope.streams_wanted);
  if (!retransmitter_.take(envelope)) return;
  if (envelope.content == Envelope::Content::bulk) {
    send({.kind = FrameKind::delivered, .call = envelope.number}, nullptr, 0);
  } else if (header.kind == FrameKind::delivered) {
    return on_delivered(header.call);
  }
  handler_.on_frame(header, payload);
}

// Keeping the streams.

void BundleProtocol::wake() {
  if (std::exchange(ticks_left_, ticks_after_last_frame) > 0) return;
  ticked_at_ = io_.now();
  io_.tick_by(ticked_at_ + bundle_tick_interval);
}

void BundleProtocol::tick() {
  const TimePoint now = io_.now();
  retransmitter_.tick();
  if (chooser_.tick(now - std::exchange(ticked_at_, now), retransmitter_.bulk_waits())) {
    io_.on_heard();
    for (Carrier* stalled : chooser_.stalled()) {
      if (!closed_) drop(*stalled, {ErrorCode::timeout, "it stalled"});
    }
  }
  if (Carrier* sluggish = closed_ ? nullptr : chooser_.sluggish()) {
    drop(*sluggish, {ErrorCode::timeout, "it was far slower than the rest"});
  }
  if (closed_) return;

  const std::list<Carrier>& carriers = chooser_.carriers();
  ticks_without_carrier_ = carriers.empty() ? ticks_without_carrier_ + 1 : 0;
  if (ticks_without_carrier_ > max_ticks_without_carrier) return fail(last_loss_);
  chooser_.choose_path();
  chooser_.dial();
  flush();
  // An empty envelope acknowledges what has come, and shows that its stream works.
  for (const Carrier& carrier : carriers) {
    if (carrier.stream->backlog_bytes() == 0) {
      carrier.stream->send(envelope(Envelope::Content::none), {}, nullptr);
    }
  }
  ticks_left_ =
      retransmitter_.busy() || carriers.empty() ? ticks_after_last_frame : ticks_left_ - 1;
  if (ticks_left_ > 0) io_.tick_by(now + bundle_tick_interval);
}

void BundleProtocol::on_lost(const CarrierIo& stream, const Error& cause) {
  std::list<Carrier>& carriers = chooser_.carriers();
  // A peer that closes the link closes every stream. A proxy may close one alone.
  if ((cause.code == ErrorCode::closed || may_be_closed_) && carriers.size() == 1)
    return fail(cause);
  if (cause.code == ErrorCode::protocol) corrupt_frames_ += 1;
  wake();
  drop(*std::find_if(carriers.begin(), carriers.end(),
                     [&](const Carrier& carrier) { return carrier.stream.get() == &stream; }),
       cause);
}

void BundleProtocol::drop(Carrier& carrier, const Error& cause) {
  log_debug("the link to rank {} drops stream {} of its {} path: {}", chooser_.rank(),
            carrier.number, name_of(carrier.path), cause.message);
  last_loss_ = cause;
  carrier.stream->close(false);
  io_.retire(std::move(carrier.stream));
  const Retransmitter::Loss loss = retransmitter_.on_lost(carrier);
  chooser_.remove(carrier);
  if (!loss.hopeful) {
    return fail(make_error(cause.code, "a frame was sent {} times in vain: {}",
                           Retransmitter::max_setbacks, cause.message));
  }
  chooser_.choose_path();
  io_.schedule_flush();
  for (const std::uint64_t number : loss.delivered) {
    if (!closed_) release_if_done(number);
  }
}

}  // namespace ferrule
