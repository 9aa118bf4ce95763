#include "collectives/publishing/publication.h"

#include <algorithm>

namespace ferrule::publishing {
namespace {

/// The other shards may never have had a revision, so none is the landmark for longer than this.
constexpr std::size_t longest_reign = 32;

/// An order among revisions that is the same on all shards, and otherwise arbitrary.
Hash merit_of(std::uint64_t revision) {
  return simd::hash_of(std::as_bytes(std::span(&revision, 1)));
}

}  // namespace

/// Makes room for a newer snapshot.
void Publication::thin_out() {
  if (shards_ == 1) return recent_.clear();
  if (recent_.size() < 2) return;
  const bool stays = ++reign_ <= longest_reign && merit_of(recent_.front().offer.revision) >
                                                      merit_of(recent_.back().offer.revision);
  if (!stays) reign_ = 0;
  recent_.erase(recent_.begin() + (stays ? 1 : 0));
}

void Publication::add(SnapshotPtr snapshot, std::uint64_t revision, std::uint64_t stamp_us) {
  // Its clock may be behind that of an earlier publisher, or may have been set back.
  last_stamp_us_ = std::max({stamp_us, last_stamp_us_ + 1, told_.edition.sequence + 1});
  last_stamp_us_ = std::min(last_stamp_us_, sequence_limit / 2 - 1);
  thin_out();
  recent_.push_back({{revision, snapshot->manifest.root, last_stamp_us_}, std::move(snapshot)});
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
  // The master has forgotten our offers, since another shard has a new publisher.
  if (bulletin.answered < told_.answered) io_.report();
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
  const auto current = std::ranges::find_if(offered_, named);
  if (current != offered_.end() && recent_.size() > 1 &&
      recent_.front().offer.stamp_us <= current->offer.stamp_us) {
    recent_.erase(recent_.begin());
    reign_ = 0;
  }
  std::vector<Item> offers = recent_;
  if (current != offered_.end() && std::ranges::none_of(offers, named)) {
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
