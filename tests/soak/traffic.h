// Which ways a peer's data really took, by its telemetry. Options alone would not tell, since a
// link depends on both of its ends, and the number of reactors on the whole group.
#pragma once

#include <ferrule/communicator.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "tests/soak/coverage.h"

namespace ferrule::soak {

/// A peer that `encrypts` does so on all its TCP links, whatever their other ends ask for.
inline Coverage observe_traffic(const Communicator& group, bool encrypts) {
  // More than handshakes and heartbeats come to.
  constexpr std::uint64_t data_bytes = 64 << 10;
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::uint32_t>, int> streams_of_link;
  int most_streams = 0;
  for (const Flow& flow : group.flows()) {
    if (flow.path == Path::shared_memory || flow.samples.back().bytes_sent < data_bytes) continue;
    const int streams = ++streams_of_link[{flow.peer.id, flow.epoch, flow.reactor}];
    most_streams = std::max(most_streams, streams);
  }
  const std::vector<std::uint64_t> sent = group.statistics().bytes_sent;
  const auto busy_reactors =
      std::count_if(sent.begin(), sent.end(), [](auto bytes) { return bytes >= data_bytes; });
  Coverage seen;
  if (encrypts && most_streams > 0) seen.note(Feature::tls);
  if (most_streams > 1) seen.note(Feature::several_streams);
  if (busy_reactors > 1) seen.note(Feature::several_reactors);
  const Members members = group.members();
  const auto is_elsewhere = [&](const Peer& peer) { return peer.site != members->front().site; };
  if (std::any_of(members->begin(), members->end(), is_elsewhere))
    seen.note(Feature::several_sites);
  return seen;
}

}  // namespace ferrule::soak
