#include "collectives/telemetry/flow_log.h"

#include <algorithm>

namespace ferrule {
namespace {

/// No more than this between two samples is only pings and acknowledgements.
constexpr std::uint64_t idle_bytes = 256;
/// On a LAN the round trip doubles all the time, and means nothing.
constexpr std::chrono::milliseconds round_trip_noise{1};

}  // namespace

void FlowLog::begin_epoch(EpochPtr epoch) {
  previous_ = std::exchange(current_, {std::move(epoch)});
}

LinkSample FlowLog::record(int rank, std::span<const Gauge> gauges, bool in_call, TimePoint now) {
  const auto last_of = [&](const Gauge& gauge) {
    const auto& samples = current_.windows[{rank, gauge.stream}].samples;
    return samples.empty() ? FlowSample{} : samples[samples.size() - 1];
  };
  const bool moved = std::any_of(gauges.begin(), gauges.end(), [&](const Gauge& gauge) {
    const FlowSample last = last_of(gauge);
    return gauge.bytes_sent + gauge.bytes_received >
           last.bytes_sent + last.bytes_received + idle_bytes;
  });

  LinkSample link{.rank = rank, .streams = static_cast<std::uint32_t>(gauges.size())};
  std::uint64_t most_sent = 0;
  for (const Gauge& gauge : gauges) {
    const FlowSample last = last_of(gauge);
    // The kernel's counts fall back to 0 when a connection is dissolved.
    FlowSample sample{std::chrono::duration_cast<std::chrono::microseconds>(now.time_since_epoch()),
                      std::max(gauge.bytes_sent, last.bytes_sent),
                      std::max(gauge.bytes_received, last.bytes_received),
                      gauge.backlog_bytes,
                      gauge.round_trip,
                      std::max(gauge.retransmissions, last.retransmissions)};
    if (gauge.backlog_bytes > idle_bytes) {
      sample.state = gauge.unread ? FlowState::late_peer : FlowState::slow_link;
    } else if (in_call && !moved) {
      sample.state = FlowState::late_peer;
    }
    sample.congested = gauge.retransmissions > last.retransmissions ||
                       (sample.state == FlowState::slow_link &&
                        gauge.round_trip > 2 * gauge.least_round_trip + round_trip_noise);

    const std::uint64_t sent = sample.bytes_sent - last.bytes_sent;
    link.bytes_sent += sent;
    link.retransmissions += sample.retransmissions - last.retransmissions;
    link.slow = link.slow || sample.state == FlowState::slow_link;
    link.congested = link.congested || sample.congested;
    if (sent > most_sent || &gauge == gauges.data()) {
      most_sent = sent;
      link.round_trip = gauge.round_trip;
      link.path = gauge.path;
      link.least_round_trip = gauge.least_round_trip;
    }

    Window& window = current_.windows[{rank, gauge.stream}];
    window.path = gauge.path;
    window.last_round = round_;
    if (window.samples.size() == samples_per_window) window.samples.pop();
    window.samples.push(sample);
  }
  return link;
}

void FlowLog::end_round() {
  ++round_;
  std::erase_if(current_.windows, [&](const auto& entry) {
    return entry.second.last_round + samples_per_window < round_;
  });
}

void FlowLog::append_to(std::vector<Flow>& flows) const {
  for (const Book* book : {&previous_, &current_}) {
    for (const auto& [key, window] : book->windows) {
      if (window.samples.empty()) continue;  // Memory ran out before its first one.
      const Member& other = book->epoch->members[key.first];
      flows.push_back({{other.id, other.name, other.site},
                       book->epoch->number,
                       reactor_,
                       key.second,
                       window.path});
      for (std::size_t index = 0; index < window.samples.size(); ++index)
        flows.back().samples.push_back(window.samples[index]);
    }
  }
}

}  // namespace ferrule
