#include "master/topology/chart.h"

#include <map>

namespace ferrule {
namespace {

/// What sites are taken to be apart when nothing measured may count: 20 ms and 1 Gbit/s.
constexpr Level assumed_between_sites{20'000, 125'000'000};

}  // namespace

void chart(Epoch& epoch) {
  std::map<std::string_view, std::uint32_t> numbers;
  for (Member& member : epoch.members) {
    member.site_number = numbers.emplace(member.site, numbers.size()).first->second;
  }
  epoch.between_sites = numbers.size() > 1 ? assumed_between_sites : Level{};
}

StatusTopology describe_topology(const Epoch& epoch, std::span<StatusRow> rows) {
  std::map<std::uint64_t, std::int64_t> hosts;
  for (std::size_t rank = 0; rank < rows.size(); ++rank) {
    rows[rank].site_number = epoch.members[rank].site_number;
    rows[rank].host_number = hosts.emplace(epoch.members[rank].host, hosts.size()).first->second;
    rows[rank].reach = "open";
  }
  return {epoch.group,        epoch.sites(),       static_cast<std::uint32_t>(hosts.size()),
          epoch.within_sites, epoch.between_sites, epoch.has_fixed_topology()};
}

}  // namespace ferrule
