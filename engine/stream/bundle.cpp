#include "engine/stream/bundle.h"

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

using Content = Envelope::Content;

constexpr Duration tick_interval = std::chrono::milliseconds(100);
constexpr int ticks_after_last_frame = 4;
/// A stream has stalled after this many silent ticks, and 4 of its round trips.
constexpr int stall_ticks = 8;
/// How long the primary path must be heard before traffic returns to it.
constexpr int probation_ticks = 20;
constexpr int max_ticks_without_carrier = 20;
constexpr int max_setbacks = 16;
/// From this many streams on, the oldest carries no bulk, so that credits do not wait behind it.
constexpr std::size_t streams_to_spare_one = 4;

/// A stream is sluggish if it delivers nothing while the others deliver this many slices each.
constexpr std::size_t sluggish_factor = 4;
/// And for this many round trips, which TCP's slow start may take.
constexpr int sluggish_round_trips = 16;

}  // namespace

Bundle::Bundle(Reactor& reactor, SlotPool& slots, BundleOptions options, Connection first,
               Path path, StreamHandler& handler)
    : Stream(reactor),
      slots_(slots),
      options_(std::move(options)),
      handler_(handler),
      path_(path),
      meter_(read_gauge(first.socket()).least_round_trip),
      flush_(reactor, [this] { flush(); }),
      timer_(reactor, [this] { tick(); }) {
  add(std::move(first), path);
}

void Bundle::add(Connection connection, Path path) {
  // The other end may have replaced streams whose end we have not seen yet.
  if (carriers_.size() >= 4 * max_streams) return reset_connection(connection.socket());
  carriers_.push_back(
      {std::make_unique<BundledStream>(reactor_, std::move(connection), slots_, options_.checksums,
                                       static_cast<Owner&>(*this)),
       next_carrier_++, path});
  choose_path();
  wake();
  flush_.schedule();
}

void Bundle::close() {
  closed_ = true;
  timer_.cancel();
  for (Carrier& carrier : carriers_) {
    // It is null only if `drop` ran out of memory.
    if (carrier.stream) carrier.stream->close(true);
  }
}

void Bundle::fail(const Error& cause) {
  close();
  handler_.on_closed(cause);
}

std::size_t Bundle::backlog_bytes() const {
  std::size_t bytes = 0;
  for (const std::uint64_t number : waiting_) bytes += bulk_.at(number).header.length;
  for (const Carrier& carrier : carriers_) bytes += carrier.stream->backlog_bytes();
  return bytes;
}

std::size_t Bundle::bytes_on_the_way() const {
  return std::max(meter_.bytes_on_the_way(), streams_on(path_) * max_slot_bytes);
}

void Bundle::read_gauges(std::vector<Gauge>& gauges) const {
  for (const Carrier& carrier : carriers_) {
    gauges.push_back(carrier.stream->gauge());
    gauges.back().stream = carrier.number;
    gauges.back().path = carrier.path;
  }
}

// Sending.

bool Bundle::send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) {
  if (closed_) return true;
  wake();
  flush_.schedule();
  if (header.length <= max_copied_bytes) {
    ordered_.push_back({header, {payload, payload + header.length}});
    return true;
  }
  waiting_.insert(next_bulk_);
  bulk_.emplace(next_bulk_++, Bulk{header, payload, token});
  if (!std::exchange(has_sent_bulk_, true)) dial();
  return false;
}

Envelope Bundle::envelope(Content content, std::uint64_t number) const {
  return {content, number, static_cast<std::uint32_t>(ordered_taken_),
          static_cast<std::uint8_t>(streams_wanted()), busy()};
}

void Bundle::flush() {
  if (closed_) return;
  send_ordered();

  while (!waiting_.empty()) {
    Carrier* carrier = carrier_with_room();
    if (carrier == nullptr) return;
    const std::uint64_t number = waiting_.extract(waiting_.begin()).value();
    Bulk& frame = bulk_.at(number);
    frame.carrier = carrier;
    if (carrier->unacknowledged_bytes == 0) carrier->progress = {ticks_, deliveries_};
    frame.borrowed = carrier->writing = true;
    carrier->unacknowledged_bytes += frame.header.length;
    carrier->stream->send(envelope(Content::bulk, number), frame.header, frame.payload);
  }
}

void Bundle::send_ordered() {
  const Carrier* oldest = oldest_on_path();
  if (oldest == nullptr) return;
  if (std::exchange(ordered_carrier_, oldest) != oldest) {
    reactor_.counters().resent_frames += std::exchange(ordered_sent_, 0);
  }
  for (; ordered_sent_ < ordered_.size(); ++ordered_sent_) {
    const Ordered& frame = ordered_[ordered_sent_];
    oldest->stream->send(envelope(Content::ordered, ordered_acknowledged_ + ordered_sent_),
                         frame.header, frame.payload.data());
  }
}

/// Of those that are not writing, the one with least on the way.
Bundle::Carrier* Bundle::carrier_with_room() {
  const Carrier* spared = streams_on(path_) >= streams_to_spare_one ? ordered_carrier_ : nullptr;
  Carrier* best = nullptr;
  for (Carrier& carrier : carriers_) {
    if (carrier.path != path_ || &carrier == spared || carrier.writing) continue;
    if (best == nullptr || carrier.unacknowledged_bytes < best->unacknowledged_bytes)
      best = &carrier;
  }
  return best;
}

void Bundle::on_written(std::uint64_t number) {
  Bulk& frame = bulk_.at(number);
  frame.borrowed = frame.carrier->writing = false;
  flush_.schedule();
  release_if_done(number);
}

void Bundle::on_delivered(std::uint64_t number) {
  const auto found = bulk_.find(number);
  if (found == bulk_.end() || std::exchange(found->second.delivered, true)) return;
  Bulk& frame = found->second;
  delivered_bytes_ += frame.header.length;
  waiting_.erase(number);
  if (Carrier* carrier = frame.carrier) {
    carrier->unacknowledged_bytes -= frame.header.length;
    carrier->progress = {ticks_, ++deliveries_};
  }
  flush_.schedule();
  release_if_done(number);
}

void Bundle::release_if_done(std::uint64_t number) {
  const auto found = bulk_.find(number);
  if (found->second.borrowed || !found->second.delivered) return;
  handler_.on_sent(bulk_.extract(found).mapped().token);
}

// Receiving.

void Bundle::on_envelope(const Envelope& envelope, const FrameHeader& header,
                         std::span<const std::byte> payload) {
  ++arrivals_;
  if (envelope.busy) wake();
  // An envelope that another has overtaken acknowledges less than we know, which wraps around.
  const std::uint32_t acknowledged =
      envelope.ordered_taken - static_cast<std::uint32_t>(ordered_acknowledged_);
  if (acknowledged > 0 && acknowledged <= ordered_.size()) {
    ordered_.erase(ordered_.begin(), ordered_.begin() + acknowledged);
    ordered_acknowledged_ += acknowledged;
    ordered_sent_ -= std::min<std::size_t>(ordered_sent_, acknowledged);
    ordered_setbacks_ = {};
  }
  if (envelope.streams_wanted > their_streams_wanted_) {
    their_streams_wanted_ = std::min<std::size_t>(envelope.streams_wanted, max_streams);
    dial();
  }

  if (envelope.content == Content::ordered && envelope.number == ordered_taken_) {
    ++ordered_taken_;
    header.kind == FrameKind::delivered ? on_delivered(header.call)
                                        : handler_.on_frame(header, payload);
  } else if (envelope.content == Content::bulk && envelope.number >= bulk_taken_below_ &&
             bulk_taken_.insert(envelope.number).second) {
    while (bulk_taken_.erase(bulk_taken_below_) > 0) ++bulk_taken_below_;
    send({.kind = FrameKind::delivered, .call = envelope.number}, nullptr, 0);
    handler_.on_frame(header, payload);
  }
}

// Keeping the streams.

void Bundle::wake() {
  if (std::exchange(ticks_left_, ticks_after_last_frame) > 0) return;
  ticked_at_ = Clock::now();
  timer_.fire_by(ticked_at_ + tick_interval);
}

void Bundle::tick() {
  const TimePoint now = Clock::now();
  ++ticks_;
  meter_.observe(std::exchange(delivered_bytes_, 0), now - std::exchange(ticked_at_, now),
                 !waiting_.empty() && !path_queues());
  listen();
  if (!closed_) replace_sluggish();
  if (closed_) return;
  ticks_without_carrier_ = carriers_.empty() ? ticks_without_carrier_ + 1 : 0;
  if (ticks_without_carrier_ > max_ticks_without_carrier) return fail(last_loss_);
  choose_path();
  dial();
  flush();
  // An empty envelope acknowledges what has come, and shows that its stream works.
  for (Carrier& carrier : carriers_) {
    if (carrier.stream->backlog_bytes() == 0) carrier.stream->send(envelope(Content::none));
  }
  ticks_left_ = busy() || carriers_.empty() ? ticks_after_last_frame : ticks_left_ - 1;
  if (ticks_left_ > 0) timer_.fire_by(now + tick_interval);
}

/// Then the path is full, and more streams would only bring losses.
bool Bundle::path_queues() const {
  std::size_t delayed = 0;
  for (const Carrier& carrier : carriers_) {
    const Gauge gauge = carrier.stream->gauge();
    delayed += carrier.path == path_ && gauge.round_trip > gauge.least_round_trip * 11 / 10;
  }
  return 2 * delayed >= streams_on(path_);
}

/// Silence is a stream's fault only while another is heard. Otherwise the peer may be frozen, which
/// is for the link and the master to judge.
void Bundle::listen() {
  std::vector<std::list<Carrier>::iterator> silent;
  for (auto carrier = carriers_.begin(); carrier != carriers_.end(); ++carrier) {
    if (carrier->stream->heard()) {
      carrier->silent_ticks = 0;
      carrier->heard_ticks = std::min(carrier->heard_ticks + 1, probation_ticks);
    } else {
      silent.push_back(carrier);
    }
  }
  if (silent.size() == carriers_.size()) return;
  ++arrivals_;
  for (const auto carrier : silent) {
    if (closed_ || ++carrier->silent_ticks < stall_ticks) continue;
    if (carrier->silent_ticks >=
        stall_ticks + 4 * carrier->stream->gauge().round_trip / tick_interval) {
      drop(carrier, {ErrorCode::timeout, "it stalled"});
    }
  }
}

/// It would hold up the end of every call. Its successor has another port, and so maybe another
/// route.
void Bundle::replace_sluggish() {
  const std::size_t bound = sluggish_factor * streams_on(path_);
  const auto sluggish =
      std::find_if(carriers_.begin(), carriers_.end(), [&](const Carrier& carrier) {
        return carrier.unacknowledged_bytes > 0 &&
               deliveries_ - carrier.progress.deliveries > bound &&
               ticks_ - carrier.progress.tick > 2 + sluggish_round_trips *
                                                        carrier.stream->gauge().least_round_trip /
                                                        tick_interval;
      });
  if (sluggish != carriers_.end())
    drop(sluggish, {ErrorCode::timeout, "it was far slower than the rest"});
}

void Bundle::on_lost(BundledStream& stream, const Error& cause) {
  // A peer that closes the link closes every stream. A proxy may close one alone.
  if (cause.code == ErrorCode::closed && carriers_.size() == 1) return fail(cause);
  if (cause.code == ErrorCode::protocol) reactor_.counters().corrupt_frames += 1;
  wake();
  drop(std::find_if(carriers_.begin(), carriers_.end(),
                    [&](const Carrier& carrier) { return carrier.stream.get() == &stream; }),
       cause);
}

void Bundle::drop(std::list<Carrier>::iterator carrier, const Error& cause) {
  log_debug("the link to rank {} drops stream {} of its {} path: {}", options_.rank,
            carrier->number, name_of(carrier->path), cause.message);
  last_loss_ = cause;
  carrier->stream->close(false);
  reactor_.retire(std::move(carrier->stream));
  bool hopeful = true;
  if (ordered_carrier_ == &*carrier) {
    ordered_carrier_ = nullptr;
    hopeful = ordered_.empty() || endures(ordered_setbacks_);
  }
  std::vector<std::uint64_t> delivered;
  for (auto& [number, frame] : bulk_) {
    if (frame.carrier != &*carrier) continue;
    frame.carrier = nullptr;
    frame.borrowed = false;
    if (frame.delivered) {
      delivered.push_back(number);
    } else {
      waiting_.insert(number);
      reactor_.counters().resent_frames += 1;
      hopeful = endures(frame.setbacks) && hopeful;
    }
  }
  carriers_.erase(carrier);
  if (!hopeful) {
    return fail(make_error(cause.code, "a frame was sent {} times in vain: {}", max_setbacks,
                           cause.message));
  }
  choose_path();
  flush_.schedule();
  for (const std::uint64_t number : delivered) {
    if (!closed_) release_if_done(number);
  }
}

bool Bundle::endures(Setbacks& setbacks) const {
  return std::exchange(setbacks.tick, ticks_) == ticks_ || ++setbacks.count < max_setbacks;
}

void Bundle::choose_path() {
  const bool primary_is_stable =
      std::any_of(carriers_.begin(), carriers_.end(), [](const Carrier& carrier) {
        return carrier.path == Path::primary && carrier.heard_ticks == probation_ticks &&
               carrier.silent_ticks == 0;
      });
  const Path other = path_ == Path::primary ? Path::backup : Path::primary;
  if (streams_on(other) == 0) return;
  if (streams_on(path_) > 0 && !(path_ == Path::backup && primary_is_stable)) return;
  path_ = other;
  if (path_ == Path::backup) reactor_.counters().failovers += 1;
  log_debug("the link to rank {} moves to its {} path", options_.rank, name_of(path_));
  meter_ = PathMeter(oldest_on_path()->stream->gauge().least_round_trip);
  their_streams_wanted_ = 0;
}

const Bundle::Carrier* Bundle::oldest_on_path() const {
  const auto oldest = std::find_if(carriers_.begin(), carriers_.end(),
                                   [&](const Carrier& carrier) { return carrier.path == path_; });
  return oldest == carriers_.end() ? nullptr : &*oldest;
}

std::size_t Bundle::streams_on(Path path) const {
  return std::count_if(carriers_.begin(), carriers_.end(),
                       [&](const Carrier& carrier) { return carrier.path == path; });
}

/// A link that carries only votes has no use for many.
std::size_t Bundle::streams_wanted() const {
  return !has_sent_bulk_        ? 1
         : options_.streams > 0 ? options_.streams
                                : std::min(meter_.streams(), options_.affordable_streams);
}

/// There are always two streams, since only a second one shows that the first has stalled.
void Bundle::dial() {
  if (!options_.dial) return;
  const std::size_t least = options_.has_backup ? 1 : 2;
  for (const Path path : {Path::primary, Path::backup}) {
    if (path == Path::backup && !options_.has_backup) continue;
    const std::size_t wanted =
        path == path_ ? std::max({least, streams_wanted(), their_streams_wanted_}) : 1;
    options_.dial(path, wanted - std::min(wanted, streams_on(path)));
  }
}

}  // namespace ferrule
