#include "collectives/telemetry/load_meter.h"

#include <algorithm>

namespace ferrule {
namespace {

constexpr Duration shortest_period = 5 * sample_interval;

}  // namespace

void LoadMeter::begin_epoch(EpochId epoch) {
  epoch_ = epoch;
  tallies_.clear();
  began_ = Clock::now();
  in_call_ = {};
  if (in_call_since_ != never) in_call_since_ = began_;
}

void LoadMeter::set_in_call(bool in_call, TimePoint now) {
  // A guest's time can be a little behind one that was read earlier.
  if (!in_call) in_call_ += std::max(now - in_call_since_, Duration());
  in_call_since_ = in_call ? now : never;
}

void LoadMeter::add(std::span<const LinkSample> samples, std::uint32_t reactor,
                    std::uint32_t reactors) {
  for (const LinkSample& sample : samples) {
    Tally& tally = tallies_[sample.rank];
    tally.bytes += sample.bytes_sent;
    tally.load.retransmissions += sample.retransmissions;

    if (reactor != 0) continue;
    ++tally.samples;
    tally.slow_samples += sample.slow;
    tally.congested_samples += sample.congested;
    tally.load.streams = sample.streams * reactors;
    // An idle link's busiest stream is any of them.
    if (sample.bytes_sent < tally.most_bytes / 8) continue;
    tally.most_bytes = std::max(tally.most_bytes, sample.bytes_sent);
    tally.load.round_trip_us = sample.round_trip.count();
    tally.load.path = sample.path;
  }
}

void LoadMeter::report(Heartbeat& heartbeat, TimePoint now) {
  if (now - began_ >= shortest_period) {
    if (in_call_since_ != never) in_call_ += now - std::exchange(in_call_since_, now);
    const Duration in_call = std::exchange(in_call_, {});
    in_call_percent_ =
        static_cast<std::uint32_t>(100 * in_call / (now - std::exchange(began_, now)));
    for (auto& [rank, tally] : std::exchange(tallies_, {})) {
      if (tally.bytes == 0 || tally.samples == 0 || in_call == Duration()) continue;
      tally.load.to = rank;
      tally.load.bytes_per_second =
          static_cast<std::uint64_t>(static_cast<double>(tally.bytes) / to_seconds(in_call));
      tally.load.slow_percent = 100 * tally.slow_samples / tally.samples;
      tally.load.congested = 4 * tally.congested_samples >= tally.samples;
      heartbeat.links.push_back(tally.load);
    }
    std::sort(heartbeat.links.begin(), heartbeat.links.end(),
              [](const LinkLoad& a, const LinkLoad& b) {
                return a.bytes_per_second > b.bytes_per_second;
              });
    if (heartbeat.links.size() > max_reported_links) heartbeat.links.resize(max_reported_links);
  }
  heartbeat.in_call_percent = in_call_percent_;
  heartbeat.links_epoch = epoch_;
}

}  // namespace ferrule
