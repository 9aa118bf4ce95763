#include "collectives/publishing/publication.h"

#include <algorithm>

namespace ferrule::publishing {

void Publication::add(SnapshotPtr snapshot, std::uint64_t revision, std::uint64_t stamp_us) {
  // Another shard may be one revision behind.
  if (recent_.size() == (shards_ > 1 ? max_offers - 1 : 1)) recent_.erase(recent_.begin());
  recent_.push_back({{revision, snapshot->manifest.root, stamp_us}, std::move(snapshot)});
  has_news_ = true;
}

void Publication::describe(Follow& follow) const {
  follow.shard = shard_;
  follow.shards = shards_;
  follow.serial = serial_;
  follow.held = told_.edition;
  for (const Item& item : offered_) follow.offers.push_back(item.offer);
}

void Publication::on_bulletin(const Bulletin& bulletin) {
  told_ = bulletin;
  has_news_ = true;
}

bool Publication::is_of_edition(const Item& item) const {
  const Edition& edition = told_.edition;
  return edition.roots.size() == shards_ && edition.roots[shard_] == item.offer.root &&
         edition.revision == item.offer.revision;
}

void Publication::offer_newest() {
  const auto named = [this](const Item& item) { return is_of_edition(item); };
  if (!recent_.empty() && named(recent_.back())) recent_.erase(recent_.begin(), recent_.end() - 1);
  std::vector<Item> offers = recent_;
  if (const auto current = std::ranges::find_if(offered_, named);
      current != offered_.end() && std::ranges::none_of(offers, named)) {
    offers.insert(offers.begin(), *current);
  }
  if (offers == offered_) return;
  offered_ = std::move(offers);
  ++serial_;
  io_.report();
}

TimePoint Publication::advance(TimePoint /*now*/) {
  if (std::exchange(has_news_, false)) {
    if (told_.answered == serial_) offer_newest();
    std::vector<SnapshotPtr> snapshots;
    snapshots.reserve(offered_.size());
    for (const Item& item : offered_) snapshots.push_back(item.snapshot);
    server_.stock(std::move(snapshots), told_.edition, sequence_limit);
  }
  server_.advance();
  return never;
}

bool Publication::is_handed_over() const {
  if (recent_.empty()) return true;
  if (told_.answered != serial_) return false;
  return told_.subscribers == 0 || (told_.is_delivered && is_of_edition(recent_.back()));
}

}  // namespace ferrule::publishing
