// Chooses among the paths and streams of a bundle: which path is in use, how many streams it should
// have, which of them takes the next frame, and which are too silent or too slow to keep.
//
// It knows nothing of frames but their sizes. Time comes to it as ticks, and it only reads the
// streams' gauges and sets their pace: its owner sends on them and closes them.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "engine/base/counters.h"
#include "engine/stream/bundle_options.h"
#include "engine/stream/carrier_io.h"
#include "engine/stream/speed_limit.h"

namespace ferrule {

inline constexpr Duration bundle_tick_interval = std::chrono::milliseconds(100);

/// A stream of a bundle, and how it has fared.
struct Carrier {
  std::unique_ptr<CarrierIo> stream;
  std::uint32_t number;
  Path path;
  std::size_t unacknowledged_bytes = 0;
  bool writing = false;  ///< It has not handed its last slice to the kernel yet.
  /// When it last delivered a slice, or began to owe one.
  struct {
    std::int64_t tick;
    std::uint64_t deliveries;
  } progress{};
  int silent_ticks = 0;  ///< In a row, and while another was heard.
  int heard_ticks = 0;
  std::uint64_t bulk_bytes = 0;       ///< All that it has been given.
  std::uint32_t retransmissions = 0;  ///< As of the last survey.
};

class PathChooser {
 public:
  /// It begins on `path`, which has that round trip.
  PathChooser(BundleOptions options, Path path, Duration round_trip, Counter& failovers);

  // The streams and their paths.

  void add(std::unique_ptr<CarrierIo> stream, Path path);
  void remove(const Carrier& carrier);
  /// Leaves a path that has no stream, and returns to the primary one once it is stable.
  void choose_path();
  /// Asks for the streams that are missing.
  void dial();
  /// The other end would like so many streams.
  void on_streams_wanted(std::size_t streams);

  // The frames.

  /// The oldest stream of the path in use, or null.
  Carrier* carrier_for_ordered();
  /// Of as many streams as the load needs, the one that has least on the way and is not writing, or
  /// null.
  Carrier* carrier_for_bulk();
  void on_bulk_queued(std::size_t bytes);
  /// No bulk frame waits or is on its way any more.
  void on_drained() { load_bytes_ = peak_load_bytes_ = 0; }
  void on_bulk_sent(Carrier& carrier, std::size_t bytes);
  static void on_bulk_written(Carrier& carrier) { carrier.writing = false; }
  /// `carrier` is null if the one that took the frame has been removed.
  void on_bulk_delivered(Carrier* carrier, std::size_t bytes);

  // Each tick calls these three, in this order.

  /// Measures the path and listens to the streams. True if any of them was heard.
  bool tick(Duration elapsed, bool bulk_waits);
  /// The streams that have been silent for too long. Ask only after a tick that heard another.
  std::vector<Carrier*> stalled();
  /// A stream that is far slower than the rest, or null.
  Carrier* sluggish();

  /// The oldest comes first.
  [[nodiscard]] std::list<Carrier>& carriers() { return carriers_; }
  [[nodiscard]] const std::list<Carrier>& carriers() const { return carriers_; }
  /// The limit is generous, since the other end may have replaced streams whose end we have not
  /// seen yet.
  [[nodiscard]] bool full() const { return carriers_.size() >= 4 * max_streams; }
  [[nodiscard]] std::size_t streams_wanted() const;
  /// What it takes to keep the path full, and each of its streams.
  [[nodiscard]] std::size_t bytes_on_the_way() const;

  [[nodiscard]] int rank() const { return options_.rank; }
  void rename(int rank) { options_.rank = rank; }

 private:
  SpeedLimit::Survey survey();
  void pace();
  bool listen();
  [[nodiscard]] std::size_t streams_on(Path path) const;
  [[nodiscard]] std::size_t busy_streams() const;

  BundleOptions options_;
  Counter& failovers_;
  Path path_;
  PathMeter meter_;
  SpeedLimit speed_limit_;
  std::list<Carrier> carriers_;
  std::uint32_t next_carrier_ = 0;
  std::int64_t ticks_ = 0;
  std::size_t delivered_bytes_ = 0;  // Since the last tick.
  std::uint64_t deliveries_ = 0;
  std::size_t load_bytes_ = 0;       // Queued, and not yet delivered.
  std::size_t peak_load_bytes_ = 0;  // Since it was last 0.
  bool has_sent_bulk_ = false;
  std::size_t their_streams_wanted_ = 0;
};

}  // namespace ferrule
