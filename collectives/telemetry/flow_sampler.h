// Reads the gauges of a channel's links into its log, for as long as the channel has work.
#pragma once

#include <functional>
#include <map>

#include "collectives/telemetry/flow_log.h"
#include "engine/link/link.h"
#include "engine/loop/events.h"

namespace ferrule {

class FlowSampler {
 public:
  struct Callbacks {
    std::function<bool()> is_busy;
    std::function<void(const std::vector<LinkSample>&)> on_samples;
  };

  /// `links` are by rank.
  FlowSampler(Reactor& reactor, std::uint32_t channel, const std::map<int, Link>& links,
              Callbacks callbacks);

  void begin_epoch(const EpochPtr& epoch) { log_.begin_epoch(epoch); }
  /// Takes a last sample, so the links must still be there.
  void end_epoch();
  /// Takes no more samples until `start`.
  void stop();
  /// Work has come. It stops by itself once there is none.
  void start();
  void append_flows(std::vector<Flow>& flows);

 private:
  void on_timer();
  void sample();

  const std::map<int, Link>& links_;
  Callbacks callbacks_;
  FlowLog log_;
  Timer timer_;
  bool running_ = false;
  std::vector<Gauge> gauges_;  // These two keep their memory between samples.
  std::vector<LinkSample> samples_;
};

}  // namespace ferrule
