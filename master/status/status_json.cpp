#include <nlohmann/json.hpp>

#include "master/status/status_layout.h"
#include "master/status/views.h"

namespace ferrule {
namespace {

nlohmann::json row_json(const StatusRow& row, const char* detail) {
  return {{"group", row.group}, {"epoch", row.epoch}, {"rank", row.rank},  {"name", row.name},
          {"site", row.site},   {"state", row.state}, {detail, row.detail}};
}

nlohmann::json level_json(const Level& level) {
  return {{"round_trip_us", level.round_trip_us}, {"bytes_per_second", level.bytes_per_second}};
}

}  // namespace

std::string status_json(const Status& status) {
  nlohmann::json json;
  json["peers"] = json["departures"] = json["links"] = json["topologies"] = nlohmann::json::array();
  for (const StatusRow& row : status.peers) {
    auto& peer = json["peers"].emplace_back(row_json(row, "last_call"));
    peer["ring_position"] = row.ring_position;
    peer["in_call_percent"] = row.in_call_percent;
    peer["straggler"] = row.straggler;
    peer["site_number"] = row.site_number;
    peer["host_number"] = row.host_number;
    peer["reach"] = row.reach;
  }
  for (const StatusRow& row : status.departures) {
    json["departures"].push_back(row_json(row, "reason"));
  }
  for (const StatusLink& link : status.links) {
    json["links"].push_back({{"group", link.group},
                             {"from", link.from},
                             {"to", link.load.to},
                             {"bytes_per_second", link.load.bytes_per_second},
                             {"round_trip_us", link.load.round_trip_us},
                             {"streams", link.load.streams},
                             {"retransmissions", link.load.retransmissions},
                             {"slow_percent", link.load.slow_percent},
                             {"congested", link.load.congested},
                             {"path", name_of(link.load.path)},
                             {"bottleneck", link.bottleneck}});
  }
  for (const StatusTopology& topology : status.topologies) {
    json["topologies"].push_back({{"group", topology.group},
                                  {"fixed", topology.fixed},
                                  {"sites", topology.sites},
                                  {"hosts", topology.hosts},
                                  {"within_sites", level_json(topology.within_sites)},
                                  {"between_sites", level_json(topology.between_sites)}});
  }
  // As ASCII, so that a terminal that shows it meets no control character.
  return json.dump(2, ' ', true, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace ferrule
