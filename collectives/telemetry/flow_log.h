// One reactor's sliding windows: turns the gauges of its streams into samples. No I/O.
#pragma once

#include <map>
#include <span>

#include "engine/base/clock.h"
#include "engine/base/fifo.h"
#include "engine/stream/gauge.h"
#include "master/control/messages.h"

namespace ferrule {

inline constexpr Duration sample_interval = std::chrono::milliseconds(20);
inline constexpr std::size_t samples_per_window = 512;

/// What all streams of a link did since their last samples.
struct LinkSample {
  int rank = 0;
  std::uint64_t bytes_sent = 0;
  std::uint32_t retransmissions = 0;
  std::uint32_t streams = 0;
  bool slow = false;
  bool congested = false;
  std::chrono::microseconds round_trip{};  ///< Of the stream that sent most, like the next two.
  Path path = Path::primary;
  std::chrono::microseconds least_round_trip{};
};

class FlowLog {
 public:
  explicit FlowLog(std::uint32_t reactor) : reactor_(reactor) {}

  void begin_epoch(EpochPtr epoch);
  /// `gauges` are those of all the link's open streams, and at least one.
  LinkSample record(int rank, std::span<const Gauge> gauges, bool in_call, TimePoint now);
  /// Ends a round of `record`. A stream that has closed is forgotten one window later.
  void end_round();
  void append_to(std::vector<Flow>& flows) const;

 private:
  struct Window {
    Path path = Path::primary;
    std::uint64_t last_round = 0;
    Fifo<FlowSample> samples;
  };

  struct Book {
    EpochPtr epoch;
    std::map<std::pair<int, std::uint32_t>, Window> windows{};  ///< By rank and stream.
  };

  std::uint32_t reactor_;
  std::uint64_t round_ = 0;
  Book previous_;
  Book current_;
};

}  // namespace ferrule
