#include <fmt/format.h>

#include "master/status/status_layout.h"
#include "master/status/views.h"

namespace ferrule {
namespace {

std::string label(const char* name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char character : legible(value)) {
    if (character == '"' || character == '\\') text += '\\';
    text += character;
  }
  return text + '"';
}

/// The format wants the samples of a metric together, and no two with the same labels.
class Gauges {
 public:
  double& at(std::string_view name, const char* help, const std::string& labels) {
    Gauge& gauge = gauges_[name];
    gauge.help = help;
    return gauge.values[labels];
  }

  [[nodiscard]] std::string text() const {
    std::string text;
    for (const auto& [name, gauge] : gauges_) {
      text += fmt::format("# HELP ferrule_{0} {1}\n# TYPE ferrule_{0} gauge\n", name, gauge.help);
      for (const auto& [labels, value] : gauge.values) {
        const std::string braced = labels.empty() ? "" : '{' + labels + '}';
        text += fmt::format("ferrule_{}{} {}\n", name, braced, value);
      }
    }
    return text;
  }

 private:
  struct Gauge {
    const char* help = "";
    std::map<std::string, double> values;
  };
  std::map<std::string_view, Gauge> gauges_;
};

void add_member(Gauges& gauges, const StatusRow& row) {
  const std::string labels =
      fmt::format("{},rank=\"{}\",{},{}", label("group", row.group), row.rank,
                  label("name", row.name), label("site", row.site));
  const auto set = [&](const char* name, const char* help, auto value) {
    gauges.at(name, help, labels) = static_cast<double>(value);
  };
  set("peer_ring_position", "The member's place on the ring.", row.ring_position);
  set("peer_in_call_ratio", "Share of time with a call in flight.", row.in_call_percent / 100.0);
  set("peer_straggler", "1 if the other members wait for this one.", row.straggler);
  gauges.at("epoch", "The number of the group's epoch.", label("group", row.group)) =
      static_cast<double>(row.epoch);
}

void add_link(Gauges& gauges, const GroupLayout& group, const StatusLink& link) {
  const LinkLoad& load = link.load;
  const std::string labels = fmt::format(
      R"({},from="{}",to="{}",{},{})", label("group", link.group), link.from, load.to,
      label("from_name", group.name_of(link.from)), label("to_name", group.name_of(load.to)));
  const auto set = [&](const char* name, const char* help, auto value) {
    gauges.at(name, help, labels) = static_cast<double>(value);
  };
  set("link_bytes_per_second", "Rate while calls were in flight.", load.bytes_per_second);
  set("link_streams", "Streams of the link.", load.streams);
  set("link_slow_ratio", "Share of call time held back by the network.", load.slow_percent / 100.0);
  set("link_congested", "1 if segments are lost or the round trip has doubled.", load.congested);
  set("link_bottleneck", "1 if the link holds its group back.", link.bottleneck);
  set("link_on_backup", "1 if the link uses its backup path.", load.path == Path::backup);
  if (load.path == Path::shared_memory) return;
  set("link_round_trip_seconds", "Round-trip time.", static_cast<double>(load.round_trip_us) / 1e6);
  set("link_retransmissions", "Segments resent between two heartbeats.", load.retransmissions);
}

}  // namespace

std::string status_metrics(const Status& status) {
  Gauges gauges;
  gauges.at("recent_departures", "Departures that the master remembers.", "") =
      static_cast<double>(status.departures.size());
  for (const auto& [name, group] : lay_out(status)) {
    const std::string prefix = label("group", name) + ',';
    const auto peers = [&](std::string_view state) -> double& {
      return gauges.at("peers", "Peers by state.", prefix + label("state", state));
    };
    // A series that is 0 is easier to alert on than one that is absent.
    for (const char* state : {"member", "recovering", "silent", "waiting"}) peers(state);
    for (const StatusRow* row : group.waiting) ++peers(row->state);
    for (const StatusRow* row : group.members) {
      ++peers(row->state);
      add_member(gauges, *row);
    }
    for (const StatusLink* link : group.links) add_link(gauges, group, *link);
  }
  return gauges.text();
}

}  // namespace ferrule
