#include "collectives/state/download_plan.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace ferrule {
namespace {

/// An earlier enumerator is nearer.
enum class Distance : std::uint8_t { in_site, in_site_relayed, outside, outside_relayed };

/// A peer that lacks the winner's state.
struct Need {
  int rank = 0;
  Distance distance = Distance::outside_relayed;  ///< To its nearest donor.
};

class DownloadPlanner {
 public:
  DownloadPlanner(std::span<const Claim> claims, const Claim& winner, const SyncNetwork& network)
      : claims_(claims), winner_(winner), network_(network) {
    for (int rank = 0; rank < std::ssize(claims); ++rank) {
      const Claim& claim = claims[rank];
      if (is_current(claim, winner)) {
        if (claim.sends()) free_donors_.push_back(rank);
        electable_donors_ += claim.electable();
      } else {
        needs_.push_back({rank});
        if (claim.sends()) sites_that_pass_on_.insert(network.site_of(rank));
        electable_needy_ += claim.electable();
      }
    }
    for (Need& need : needs_) {
      for (const int donor : free_donors_) {
        need.distance = std::min(need.distance, distance_between(need.rank, donor));
        if (need.distance == Distance::in_site) break;
      }
    }
    std::stable_sort(needs_.begin(), needs_.end(), [this](const Need& one, const Need& other) {
      return goes_before(one, other);
    });
  }

  std::vector<Download> plan() {
    std::vector<Download> downloads;
    std::vector<Need> served;
    std::set<std::uint32_t> sites_served;
    for (const Need& need : needs_) {
      const Claim& claim = claims_[need.rank];
      if (hangs_on_one_peer() && claim.electable() && !downloads.empty()) break;
      const std::uint32_t site = network_.site_of(need.rank);
      // Where nobody may pass the state on, it has to cross for each receiver.
      const bool crosses_once =
          need.distance >= Distance::outside && sites_that_pass_on_.contains(site);
      if (crosses_once && (!claim.sends() || sites_served.contains(site))) continue;
      Download download = download_for(need.rank);
      if (!add_donor(download, need.distance)) continue;
      downloads.push_back(std::move(download));
      served.push_back(need);
      sites_served.insert(site);
    }
    for (std::size_t donors = 1; donors < max_donors; ++donors) {
      for (std::size_t index = 0; index < downloads.size(); ++index) {
        add_donor(downloads[index], served[index].distance);
      }
    }
    return downloads;
  }

 private:
  /// Then one death can take the winner away, and the run must be able to go on from an older
  /// state. So the peers that have one are overwritten last, and one at a time.
  [[nodiscard]] bool hangs_on_one_peer() const { return electable_donors_ == 1; }

  [[nodiscard]] Distance distance_between(int one, int other) const {
    const bool relayed = network_.is_relayed(one, other);
    if (network_.site_of(one) == network_.site_of(other)) {
      return relayed ? Distance::in_site_relayed : Distance::in_site;
    }
    return relayed ? Distance::outside_relayed : Distance::outside;
  }

  /// Those with the least to lose go first, and those that are nearest to a donor.
  [[nodiscard]] bool goes_before(const Need& one, const Need& other) const {
    const auto worth = [this](const Need& need) {
      const Claim& claim = claims_[need.rank];
      return std::tuple(claim.electable(), claim.standing, claim.revision);
    };
    if (hangs_on_one_peer()) {
      return std::pair(worth(one), one.distance) < std::pair(worth(other), other.distance);
    }
    return std::pair(one.distance, worth(one)) < std::pair(other.distance, worth(other));
  }

  [[nodiscard]] Download download_for(int rank) const {
    const Claim& claim = claims_[rank];
    const bool staged = hangs_on_one_peer() && electable_needy_ == 1 && claim.electable() &&
                        !is_new_to(claim, winner_);
    return {.receiver = rank,
            .with_own_tensors = claim.standing == Standing::joiner ||
                                claim.standing < winner_.effective_standing() ||
                                (claim.valid == 0 && claim.standing != Standing::synced),
            .staged = staged,
            .head_start = !staged && (claim.unhashed != 0 || winner_.unhashed != 0)};
  }

  /// False if no donor at that distance is free.
  bool add_donor(Download& download, Distance distance) {
    const auto donor = std::find_if(free_donors_.begin(), free_donors_.end(), [&](int rank) {
      return distance_between(download.receiver, rank) == distance;
    });
    if (donor == free_donors_.end()) return false;
    download.donors.push_back(*donor);
    free_donors_.erase(donor);
    return true;
  }

  std::span<const Claim> claims_;
  const Claim& winner_;
  const SyncNetwork& network_;
  std::vector<int> free_donors_;
  std::vector<Need> needs_;
  std::set<std::uint32_t> sites_that_pass_on_;  // Each has a receiver that may send afterwards.
  int electable_donors_ = 0;
  int electable_needy_ = 0;
};

}  // namespace

std::vector<Download> plan_downloads(std::span<const Claim> claims, const Claim& winner,
                                     const SyncNetwork& network) {
  return DownloadPlanner(claims, winner, network).plan();
}

}  // namespace ferrule
