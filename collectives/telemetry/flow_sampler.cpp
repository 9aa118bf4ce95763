#include "collectives/telemetry/flow_sampler.h"

namespace ferrule {

FlowSampler::FlowSampler(Reactor& reactor, std::uint32_t channel, const std::map<int, Link>& links,
                         Callbacks callbacks)
    : links_(links),
      callbacks_(std::move(callbacks)),
      log_(channel),
      timer_(reactor, [this] { on_timer(); }) {}

void FlowSampler::end_epoch() {
  const bool was_running = running_;
  stop();
  if (was_running) sample();
}

void FlowSampler::stop() {
  running_ = false;
  timer_.cancel();
}

void FlowSampler::start() {
  if (!std::exchange(running_, true)) timer_.fire_by(Clock::now() + sample_interval);
}

void FlowSampler::append_flows(std::vector<Flow>& flows) {
  if (running_) sample();
  log_.append_to(flows);
}

void FlowSampler::on_timer() {
  sample();
  running_ = false;
  if (callbacks_.is_busy()) start();
}

void FlowSampler::sample() {
  const TimePoint now = Clock::now();
  const bool busy = callbacks_.is_busy();
  samples_.clear();
  for (const auto& [rank, link] : links_) {
    gauges_.clear();
    link.read_gauges(gauges_);
    if (!gauges_.empty()) samples_.push_back(log_.record(rank, gauges_, busy, now));
  }
  log_.end_round();
  callbacks_.on_samples(samples_);
}

}  // namespace ferrule
