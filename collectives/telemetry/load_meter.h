// Sums up, for the next heartbeat, what the links carried and how long calls were in flight. No
// I/O.
#pragma once

#include "collectives/telemetry/flow_log.h"

namespace ferrule {

class LoadMeter {
 public:
  void begin_epoch(EpochId epoch);
  [[nodiscard]] bool in_call() const { return in_call_since_ != never; }
  /// Only if that is news.
  void set_in_call(bool in_call, TimePoint now);
  /// The reactors share the paths, so the first speaks for all on their state.
  void add(std::span<const LinkSample> samples, std::uint32_t reactor, std::uint32_t reactors);
  /// Fills in the loads since the last time. It has no links if that was only a moment ago.
  void report(Heartbeat& heartbeat, TimePoint now);

 private:
  struct Tally {
    LinkLoad load;
    std::uint64_t bytes = 0;
    std::uint64_t most_bytes = 0;  ///< In one sample.
    std::uint32_t samples = 0;
    std::uint32_t slow_samples = 0;
    std::uint32_t congested_samples = 0;
  };

  EpochId epoch_ = 0;
  TimePoint began_ = Clock::now();
  TimePoint in_call_since_ = never;
  Duration in_call_{};
  std::uint32_t in_call_percent_ = 0;
  std::map<int, Tally> tallies_;
};

}  // namespace ferrule
