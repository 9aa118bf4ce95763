// What each stream between two peers has done lately. See docs/telemetry.md.
#pragma once

#include <ferrule/pending.h>
#include <ferrule/result.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule {

enum class FlowState : std::uint8_t {
  flowing,    ///< Data moves, and none queues up here.
  slow_link,  ///< Data queues up here, and the network is what holds it back.
  late_peer,  ///< A call is in flight, and the stream has nothing to carry or is not being read.
};

struct FlowSample {
  std::chrono::microseconds time{};  ///< Of CLOCK_MONOTONIC.
  std::uint64_t bytes_sent = 0;      ///< Since the stream opened, as acknowledged.
  std::uint64_t bytes_received = 0;  ///< Likewise.
  std::uint64_t backlog_bytes = 0;   ///< Queued here or in the kernel, and not yet sent.
  std::chrono::microseconds round_trip{};
  std::uint32_t retransmissions = 0;  ///< Segments, since the stream opened.
  FlowState state = FlowState::flowing;
  bool congested = false;  ///< Segments are being lost, or the round trip has doubled.
};

enum class Path : std::uint8_t { primary, backup, shared_memory };

constexpr std::string_view name_of(Path path) {
  constexpr std::string_view names[] = {"primary", "backup", "shared_memory"};
  return path <= Path::shared_memory ? names[static_cast<std::size_t>(path)] : "unknown";
}

struct Flow {
  Peer peer;  ///< The other end.
  std::uint64_t epoch = 0;
  std::uint32_t reactor = 0;
  std::uint32_t stream = 0;  ///< Its number among those of that peer, epoch and reactor.
  Path path = Path::primary;
  std::vector<FlowSample> samples{};  ///< The oldest first. Never empty.
};

/// Writes the flows as a trace that ui.perfetto.dev opens.
Result<void> write_trace(std::span<const Flow> flows, const std::string& file);

}  // namespace ferrule
