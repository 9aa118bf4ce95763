#include "collectives/protocol/voting.h"

#include <algorithm>
#include <bit>
#include <span>

namespace ferrule {
namespace {

/// A round between sites takes far longer than a few more votes do. With this, the most peers that
/// a group can have need 12 numbers within a site and 45 between sites.
constexpr std::size_t radix_between_sites = 16;
constexpr std::uint32_t first_number_between_sites = std::bit_width(max_peers - 1);

/// After each round, a member has heard from `radix` times as many of those before it.
void disseminate(Voting& voting, std::span<const int> ranks, std::size_t here, std::size_t radix,
                 std::uint32_t number) {
  for (std::size_t known = 1; known < ranks.size(); known *= radix) {
    const Voting::Votes earlier = voting.awaited;
    for (std::size_t distance = known; distance < std::min(known * radix, ranks.size());
         distance += known) {
      voting.casts.push_back({earlier, ranks[(here + distance) % ranks.size()], number});
      voting.awaited |= Voting::Votes{1} << number++;
    }
  }
}

/// Along a binomial tree from the first rank, the largest branch first.
void pass_on(Voting& voting, std::span<const int> ranks, std::size_t here) {
  if (here > 0) voting.awaited |= Voting::Votes{1} << first_number_between_sites;
  for (std::size_t bit = std::bit_floor(ranks.size()); bit > 0; bit /= 2) {
    if (here % (2 * bit) != 0 || here + bit >= ranks.size()) continue;
    voting.casts.push_back({voting.awaited, ranks[here + bit], first_number_between_sites});
  }
}

}  // namespace

Voting Voting::of(const Epoch& epoch, int rank) {
  std::vector<std::vector<int>> sites(epoch.sites());
  for (int other = 0; other < std::ssize(epoch.members); ++other) {
    sites[epoch.members[other].site_number].push_back(other);
  }
  // The first rank of a site speaks for it, so that is one without a relay if there is any.
  for (std::vector<int>& site : sites) {
    const auto is_open = [&](int other) { return !epoch.members[other].needs_relay; };
    const auto speaker = std::find_if(site.begin(), site.end(), is_open);
    if (speaker != site.end()) std::rotate(site.begin(), speaker, site.end());
  }
  const std::uint32_t home = epoch.members[rank].site_number;
  const std::vector<int>& neighbours = sites[home];
  const auto here = static_cast<std::size_t>(std::find(neighbours.begin(), neighbours.end(), rank) -
                                             neighbours.begin());

  Voting voting;
  disseminate(voting, neighbours, here, 2, 0);
  if (sites.size() == 1) return voting;
  if (here == 0) {
    std::vector<int> speakers;
    speakers.reserve(sites.size());
    for (const std::vector<int>& site : sites) speakers.push_back(site.front());
    disseminate(voting, speakers, home, radix_between_sites, first_number_between_sites);
  }
  pass_on(voting, neighbours, here);
  return voting;
}

}  // namespace ferrule
