#include "collectives/protocol/resumption.h"

#include <algorithm>

namespace ferrule {
namespace {

// These two take ranges that are in order, and of which none overlaps another.

auto first_beyond(const auto& ranges, std::uint64_t element) {
  return std::partition_point(ranges.begin(), ranges.end(),
                              [&](const Range& range) { return range.end() <= element; });
}

bool cover(const auto& ranges, const Range& wanted) {
  std::uint64_t reached = wanted.offset;
  for (auto range = first_beyond(ranges, reached);
       range != ranges.end() && range->offset <= reached && reached < wanted.end(); ++range) {
    reached = range->end();
  }
  return reached >= wanted.end();
}

void append(std::vector<Resumption::Origin>& origins, std::uint64_t offset, std::uint64_t end,
            const EpochPtr& epoch) {
  if (offset >= end) return;
  if (origins.empty() || origins.back().end() != offset ||
      origins.back().epoch->roster != epoch->roster) {
    origins.push_back({{offset, 0}, epoch});
  }
  origins.back().count += end - offset;
}

}  // namespace

void Resumption::begin_attempt(std::uint64_t count, const EpochPtr& epoch) {
  std::vector<Origin> all;
  std::uint64_t reached = 0;
  for (const Origin& origin : origins_) {
    append(all, reached, origin.offset, epoch);
    append(all, origin.offset, origin.end(), origin.epoch);
    reached = origin.end();
  }
  append(all, reached, count, epoch);
  origins_ = std::move(all);
}

void Resumption::add_finished(std::span<const Range> ranges) {
  std::vector<Range> all = finished_;
  all.insert(all.end(), ranges.begin(), ranges.end());
  std::sort(all.begin(), all.end(),
            [](const Range& one, const Range& other) { return one.offset < other.offset; });
  finished_.clear();
  for (const Range& range : all) {
    if (finished_.empty() || finished_.back().end() < range.offset) finished_.push_back(range);
    Range& last = finished_.back();
    last.count = std::max(last.end(), range.end()) - last.offset;
  }
}

bool Resumption::agrees_with(std::span<const KeptRange> kept, const Epoch& verdict,
                             PeerId self) const {
  const auto can_be_kept = [&](const KeptRange& range) {
    if (range.holder == 0 || range.holder == self) return cover(finished_, range);
    return cover(origins_, range) && verdict.rank_of(range.holder) >= 0;
  };
  return std::all_of(kept.begin(), kept.end(), can_be_kept) &&
         std::all_of(finished_.begin(), finished_.end(),
                     [&](const Range& range) { return cover(kept, range); });
}

void Resumption::keep(std::span<const KeptRange> kept) {
  std::vector<Origin> remaining;
  for (const KeptRange& range : kept) {
    for (auto origin = first_beyond(origins_, range.offset);
         origin != origins_.end() && origin->offset < range.end(); ++origin) {
      append(remaining, std::max(range.offset, origin->offset),
             std::min(range.end(), origin->end()), origin->epoch);
    }
  }
  kept_.assign(kept.begin(), kept.end());
  origins_ = std::move(remaining);
}

bool Resumption::keeps(std::uint64_t element) const { return cover(kept_, {element, 1}); }

}  // namespace ferrule
