#include "engine/stream/path_chooser.h"

#include <algorithm>
#include <utility>

#include "engine/base/diagnostics.h"
#include "engine/base/slot_pool.h"

namespace ferrule {
namespace {

/// A stream has stalled after this many silent ticks, and 4 of its round trips.
constexpr int stall_ticks = 8;
/// How long the primary path must be heard before traffic returns to it.
constexpr int probation_ticks = 20;
/// From this many streams on, the oldest carries no bulk, so that credits do not wait behind it.
constexpr std::size_t streams_to_spare_one = 4;
/// The most that are dialled before there is a slice for them.
constexpr std::size_t streams_ahead = 12;

/// Slow start doubles each stream's rate in a round trip, so four times the streams save two round
/// trips. But so many would then overrun the path. The extra ones, the sprinters, therefore carry
/// only what six round trips of it do, while the others are still speeding up.
constexpr std::size_t sprint_bytes = 1 * mib;
/// The kernel counts what it sends again in segments.
constexpr std::size_t usual_segment_bytes = 1448;

/// A stream is sluggish if it delivers nothing while the others deliver this many slices each.
constexpr std::size_t sluggish_factor = 4;
/// And for this many round trips, which TCP's slow start may take.
constexpr int sluggish_round_trips = 16;

}  // namespace

PathChooser::PathChooser(BundleOptions options, Path path, Duration round_trip, Counter& failovers)
    : options_(std::move(options)),
      failovers_(failovers),
      path_(path),
      meter_(round_trip),
      speed_limit_(round_trip) {}

// The streams and their paths.

void PathChooser::add(std::unique_ptr<CarrierIo> stream, Path path) {
  carriers_.push_back({std::move(stream), next_carrier_++, path});
  choose_path();
}

void PathChooser::remove(const Carrier& carrier) {
  carriers_.remove_if([&](const Carrier& other) { return &other == &carrier; });
}

void PathChooser::choose_path() {
  const bool primary_is_stable =
      std::any_of(carriers_.begin(), carriers_.end(), [](const Carrier& carrier) {
        return carrier.path == Path::primary && carrier.heard_ticks == probation_ticks &&
               carrier.silent_ticks == 0;
      });
  const Path other = path_ == Path::primary ? Path::backup : Path::primary;
  if (streams_on(other) == 0) return;
  if (streams_on(path_) > 0 && !(path_ == Path::backup && primary_is_stable)) return;
  path_ = other;
  if (path_ == Path::backup) failovers_ += 1;
  log_debug("the link to rank {} moves to its {} path", options_.rank, name_of(path_));
  const Duration round_trip = carrier_for_ordered()->stream->gauge().least_round_trip;
  meter_ = PathMeter(round_trip);
  speed_limit_ = SpeedLimit(round_trip);
  their_streams_wanted_ = 0;
}

/// There are always two streams, since only a second one shows that the first has stalled.
void PathChooser::dial() {
  if (!options_.dial) return;
  const std::size_t least = options_.has_backup ? 1 : 2;
  for (const Path path : {Path::primary, Path::backup}) {
    if (path == Path::backup && !options_.has_backup) continue;
    const std::size_t wanted =
        path == path_ ? std::max({least, streams_wanted(), their_streams_wanted_}) : 1;
    options_.dial(path, wanted - std::min(wanted, streams_on(path)));
  }
}

void PathChooser::on_streams_wanted(std::size_t streams) {
  if (streams <= their_streams_wanted_) return;
  their_streams_wanted_ = std::min(streams, max_streams);
  dial();
}

/// A link may never carry more than votes, so until its first slice it gets only a few.
std::size_t PathChooser::streams_wanted() const {
  if (options_.streams > 0) return has_sent_bulk_ ? options_.streams : 1;
  if (!has_sent_bulk_ && !options_.dials_ahead) return 1;
  const std::size_t regular =
      std::min(meter_.streams(), has_sent_bulk_ ? max_streams : streams_ahead);
  const std::size_t sprinters = meter_.starts_slowly() ? options_.sprinters : 0;
  return std::min({regular + sprinters, options_.affordable_streams, max_streams});
}

std::size_t PathChooser::streams_on(Path path) const {
  return std::count_if(carriers_.begin(), carriers_.end(),
                       [&](const Carrier& carrier) { return carrier.path == path; });
}

std::size_t PathChooser::busy_streams() const {
  return std::count_if(carriers_.begin(), carriers_.end(),
                       [](const Carrier& carrier) { return carrier.unacknowledged_bytes > 0; });
}

std::size_t PathChooser::bytes_on_the_way() const {
  return std::max(meter_.bytes_on_the_way(), streams_on(path_) * max_slot_bytes);
}

// The frames.

Carrier* PathChooser::carrier_for_ordered() {
  const auto oldest = std::find_if(carriers_.begin(), carriers_.end(),
                                   [&](const Carrier& carrier) { return carrier.path == path_; });
  return oldest == carriers_.end() ? nullptr : &*oldest;
}

Carrier* PathChooser::carrier_for_bulk() {
  const Carrier* spared =
      streams_on(path_) >= streams_to_spare_one ? carrier_for_ordered() : nullptr;
  const std::size_t needed = meter_.streams_for(peak_load_bytes_);
  const std::size_t regular = std::max(meter_.streams() - 1, least_busy_streams);
  const std::size_t in_use = options_.streams > 0 ? carriers_.size() : std::min(needed, regular);
  const bool sprints = needed > meter_.streams() && !speed_limit_.was_overrun();
  std::size_t place = 0;
  Carrier* best = nullptr;
  for (Carrier& carrier : carriers_) {
    if (carrier.path != path_ || &carrier == spared) continue;
    const bool may_send = place++ < in_use || (sprints && carrier.bulk_bytes < sprint_bytes);
    if (!may_send || carrier.writing) continue;
    if (best == nullptr || carrier.unacknowledged_bytes < best->unacknowledged_bytes)
      best = &carrier;
  }
  return best;
}

void PathChooser::on_bulk_queued(std::size_t bytes) {
  load_bytes_ += bytes;
  peak_load_bytes_ = std::max(peak_load_bytes_, load_bytes_);
  if (!std::exchange(has_sent_bulk_, true)) dial();
}

void PathChooser::on_bulk_sent(Carrier& carrier, std::size_t bytes) {
  if (carrier.unacknowledged_bytes == 0) carrier.progress = {ticks_, deliveries_};
  carrier.writing = true;
  carrier.bulk_bytes += bytes;
  carrier.unacknowledged_bytes += bytes;
  if (carrier.unacknowledged_bytes == bytes) pace();
}

void PathChooser::on_bulk_delivered(Carrier* carrier, std::size_t bytes) {
  delivered_bytes_ += bytes;
  load_bytes_ -= std::min(load_bytes_, bytes);
  if (load_bytes_ == 0) on_drained();
  if (carrier == nullptr) return;
  carrier->unacknowledged_bytes -= bytes;
  carrier->progress = {ticks_, ++deliveries_};
  if (carrier->unacknowledged_bytes == 0) pace();
}

// The ticks.

bool PathChooser::tick(Duration elapsed, bool bulk_waits) {
  ++ticks_;
  const SpeedLimit::Survey found = survey();
  // If the path queues it is full, and more streams would only bring losses.
  meter_.observe(std::exchange(delivered_bytes_, 0), elapsed,
                 bulk_waits && !found.path_queues && !speed_limit_.limit());
  if (options_.streams == 0) speed_limit_.observe(found, elapsed, bulk_waits);
  pace();
  return listen();
}

SpeedLimit::Survey PathChooser::survey() {
  SpeedLimit::Survey found;
  std::size_t delayed = 0;
  for (Carrier& carrier : carriers_) {
    if (carrier.path != path_ || carrier.unacknowledged_bytes == 0) continue;
    const Gauge gauge = carrier.stream->gauge();
    const std::uint32_t before = std::exchange(carrier.retransmissions, gauge.retransmissions);
    ++found.busy_streams;
    found.lost_bytes += (gauge.retransmissions - before) * usual_segment_bytes;
    found.bytes_per_second += static_cast<double>(gauge.bytes_per_second);
    delayed += gauge.round_trip > gauge.least_round_trip * 11 / 10;
  }
  found.path_queues = 2 * delayed >= found.busy_streams;
  return found;
}

/// The streams that have slices on the way share the limit evenly.
void PathChooser::pace() {
  const std::optional<double> limit = speed_limit_.limit();
  const std::size_t busy = busy_streams();
  for (const Carrier& carrier : carriers_) {
    if (carrier.unacknowledged_bytes == 0) continue;
    carrier.stream->pace(limit ? static_cast<std::uint64_t>(*limit) / busy : UINT64_MAX);
  }
}

/// Silence is a stream's fault only while another is heard. Otherwise the peer may be frozen, which
/// is for the link and the master to judge.
bool PathChooser::listen() {
  std::vector<Carrier*> silent;
  for (Carrier& carrier : carriers_) {
    if (carrier.stream->heard()) {
      carrier.silent_ticks = 0;
      carrier.heard_ticks = std::min(carrier.heard_ticks + 1, probation_ticks);
    } else {
      silent.push_back(&carrier);
    }
  }
  if (silent.size() == carriers_.size()) return false;
  for (Carrier* carrier : silent) ++carrier->silent_ticks;
  return true;
}

std::vector<Carrier*> PathChooser::stalled() {
  std::vector<Carrier*> found;
  for (Carrier& carrier : carriers_) {
    if (carrier.silent_ticks >= stall_ticks &&
        carrier.silent_ticks >=
            stall_ticks + 4 * carrier.stream->gauge().round_trip / bundle_tick_interval) {
      found.push_back(&carrier);
    }
  }
  return found;
}

/// It would hold up the end of every call. Its successor has another port, and so maybe another
/// route.
Carrier* PathChooser::sluggish() {
  const std::size_t bound = sluggish_factor * std::max(busy_streams(), least_busy_streams);
  for (Carrier& carrier : carriers_) {
    if (carrier.unacknowledged_bytes == 0 || deliveries_ - carrier.progress.deliveries <= bound) {
      continue;
    }
    const Duration slow_start = sluggish_round_trips * carrier.stream->gauge().least_round_trip;
    if (ticks_ - carrier.progress.tick > 2 + slow_start / bundle_tick_interval) return &carrier;
  }
  return nullptr;
}

}  // namespace ferrule
