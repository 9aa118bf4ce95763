#include "master/topology/chart.h"

#include <map>
#include <numeric>
#include <set>

#include "engine/base/diagnostics.h"
#include "master/topology/scale.h"

namespace ferrule {
namespace {

/// What sites are taken to be apart when nothing measured may count: 20 ms and 1 Gbit/s.
constexpr Level assumed_between_sites{20'000, 125'000'000};
/// Less than this counts as a LAN's, so that all LANs give the same algorithms and the same bits.
constexpr std::uint64_t longest_lan_round_trip_us = 750;
/// Zones are on one site if the most distant ones are this many times as far apart.
constexpr std::uint64_t site_contrast = 8;

/// 0 if neither can dial the other.
std::uint64_t round_trip_us(const Epoch& epoch, std::size_t one, std::size_t other) {
  return figure_of(std::max(epoch.zones[one].class_to(other), epoch.zones[other].class_to(one)));
}

/// For each zone, the first one of those that a chain of short round trips leads to.
std::vector<std::size_t> clusters_of(const Epoch& epoch) {
  const std::size_t count = epoch.zones.size();
  std::uint64_t limit_us = near_round_trip.count();
  for (std::size_t one = 0; one < count; ++one) {
    for (std::size_t other = 0; other < one; ++other) {
      limit_us = std::max(limit_us, round_trip_us(epoch, one, other) / site_contrast);
    }
  }
  std::vector<std::size_t> clusters(count);
  std::iota(clusters.begin(), clusters.end(), 0);
  for (std::size_t one = 0; one < count; ++one) {
    for (std::size_t other = 0; other < one; ++other) {
      const std::uint64_t apart_us = round_trip_us(epoch, one, other);
      if (apart_us == 0 || apart_us >= limit_us || clusters[one] == clusters[other]) continue;
      const auto [kept, merged] = std::minmax({clusters[one], clusters[other]});
      std::replace(clusters.begin(), clusters.end(), merged, kept);
    }
  }
  return clusters;
}

/// The elastic optimisers tag the label of each sharded replica with '#' and 16 hex digits.
std::string_view label_of(const Member& member) {
  const std::string_view site = member.site;
  const std::size_t mark = site.find_last_not_of("0123456789abcdef");
  const bool is_tagged = mark != site.npos && site[mark] == '#' && site.size() - mark == 17;
  return is_tagged ? site.substr(0, mark) : site;
}

void number_sites(Epoch& epoch) {
  const bool is_fixed = epoch.has_fixed_topology();
  const std::vector<std::size_t> clusters = clusters_of(epoch);
  std::map<std::pair<std::string_view, std::size_t>, std::uint32_t> numbers;
  for (Member& member : epoch.members) {
    const std::string_view label = label_of(member);
    const std::size_t cluster = is_fixed || !label.empty() ? 0 : clusters[member.zone];
    member.site_number = numbers.try_emplace({label, cluster}, numbers.size()).first->second;
  }
}

/// With a fixed topology none is marked, since the marks decide in which order values are added.
void mark_relayed_members(Epoch& epoch) {
  std::vector<bool> is_relayed(std::max<std::size_t>(epoch.zones.size(), 1));
  for (std::size_t one = 0; one < epoch.zones.size(); ++one) {
    for (std::size_t other = 0; other < one; ++other) {
      if (round_trip_us(epoch, one, other) == 0) is_relayed[one] = is_relayed[other] = true;
    }
  }
  const bool is_fixed = epoch.has_fixed_topology();
  for (Member& member : epoch.members) member.needs_relay = !is_fixed && is_relayed[member.zone];
}

void take_slower(std::uint64_t& rate, std::uint64_t other) {
  if (other != 0 && (rate == 0 || other < rate)) rate = other;
}

void measure_levels(Epoch& epoch) {
  Level& within = epoch.within_sites;
  Level& between = epoch.between_sites;
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::set<std::uint64_t>> hosts;
  for (const Member& member : epoch.members) {
    hosts[{member.site_number, member.zone}].insert(member.host);
  }
  std::vector<std::uint64_t> outer_rates(epoch.sites());
  for (const auto& [place, own_hosts] : hosts) {
    const auto [site, zone] = place;
    outer_rates[site] = std::max(outer_rates[site], epoch.zones[zone].outer_bytes_per_second);
    if (own_hosts.size() > 1) {
      take_slower(within.bytes_per_second, epoch.zones[zone].inner_bytes_per_second);
    }
    for (const auto& [other, other_hosts] : hosts) {
      if (other == place && own_hosts.size() == 1) continue;
      std::uint64_t& longest_us = (other.first == site ? within : between).round_trip_us;
      longest_us = std::max(longest_us, round_trip_us(epoch, zone, other.second));
    }
  }
  for (const std::uint64_t rate : outer_rates) take_slower(between.bytes_per_second, rate);
  if (std::chrono::microseconds(within.round_trip_us) >= near_round_trip) {
    take_slower(within.bytes_per_second, between.bytes_per_second);
  }
  if (within.round_trip_us < longest_lan_round_trip_us) within.round_trip_us = 0;
}

}  // namespace

void chart_sites(Epoch& epoch) {
  number_sites(epoch);
  mark_relayed_members(epoch);
  epoch.within_sites = epoch.between_sites = {};
  if (!epoch.has_fixed_topology()) measure_levels(epoch);
  if (epoch.sites() == 1) {
    epoch.between_sites = {};
  } else if (std::chrono::microseconds(epoch.between_sites.round_trip_us) < near_round_trip) {
    // Only labels or a relay part them, and either stands for a link that is slow.
    epoch.between_sites = assumed_between_sites;
  }
  if (epoch.zones.size() == 1 && epoch.within_sites == Level{}) epoch.zones.clear();
}

std::string advice_for(const Member& peer) {
  return fmt::format(
      "open TCP port {} of {} to the other peers, and set its `advertise` if it is behind NAT, or "
      "else start the master with `ferrule master --relay`",
      peer.address.substr(peer.address.rfind(':') + 1), peer.name);
}

StatusTopology describe_topology(const Epoch& epoch, std::span<StatusRow> rows) {
  std::vector<const char*> reaches(std::max<std::size_t>(epoch.zones.size(), 1), "open");
  for (std::size_t zone = 0; zone < epoch.zones.size(); ++zone) {
    for (std::size_t other = 0; other < epoch.zones.size(); ++other) {
      if (epoch.zones[other].class_to(zone) != 0) continue;
      const bool is_relayed = epoch.zones[zone].class_to(other) == 0;
      reaches[zone] = is_relayed ? "relayed" : "closed";
      if (is_relayed) break;
    }
  }
  std::map<std::uint64_t, std::int64_t> hosts;
  for (std::size_t rank = 0; rank < rows.size(); ++rank) {
    const Member& member = epoch.members[rank];
    rows[rank].site_number = member.site_number;
    rows[rank].host_number = hosts.emplace(member.host, hosts.size()).first->second;
    rows[rank].reach = reaches[epoch.zones.empty() ? 0 : member.zone];
  }
  return {epoch.group,        epoch.sites(),       static_cast<std::uint32_t>(hosts.size()),
          epoch.within_sites, epoch.between_sites, epoch.has_fixed_topology()};
}

}  // namespace ferrule
