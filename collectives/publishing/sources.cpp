#include "collectives/publishing/sources.h"

#include <algorithm>
#include <tuple>

#include "engine/base/diagnostics.h"

namespace ferrule::publishing {
namespace {

using namespace std::chrono_literals;

/// A trial takes a part of the rival's link from the chain, so trials that are lost grow rare.
constexpr Duration first_pause = 2s;
constexpr Duration longest_pause = 64s;
constexpr Duration shortest_trial = 500ms;
constexpr double winning_margin = 1.5;
/// Then the chain is tried again, since its slow member may have recovered.
constexpr Duration beaten_time = 60s;

}  // namespace

void Sources::list(const Bulletin& bulletin) {
  neighbours_ = bulletin.neighbours;
  publishers_ = bulletin.publishers;
  std::vector<Contact> all = neighbours_;
  all.insert(all.end(), publishers_.begin(), publishers_.end());
  std::erase_if(all, [](const Contact& each) { return each.id == 0; });
  io_.keep_sources(all);
}

void Sources::begin(TimePoint now) {
  in_trial_ = false;
  began_ = now;
  pause_ = first_pause;
  ends_ = now + pause_;
  lost_trials_ = 0;
  source_bytes_ = rival_bytes_ = 0;
}

void Sources::on_progress(bool from_rival, std::size_t bytes) {
  (from_rival ? rival_bytes_ : source_bytes_) += static_cast<double>(bytes);
  chunk_bytes_ = std::max(chunk_bytes_, static_cast<double>(bytes));
}

/// Long enough for a few chunks. Where nothing comes there is nothing to lose.
Duration Sources::trial_time() const {
  if (bytes_per_second_ == 0) return pause_ / 2;
  const std::chrono::duration<double> time(2 * chunk_bytes_ / bytes_per_second_);
  return std::clamp(std::chrono::ceil<Duration>(time), shortest_trial, pause_ / 2);
}

TimePoint Sources::advance(std::size_t missing_bytes, TimePoint now) {
  std::erase_if(beaten_until_, [&](const auto& entry) { return entry.second <= now; });
  if (now < ends_) return ends_;
  const double seconds = to_seconds(now - began_);
  if (in_trial_) {
    end_trial(seconds, now);
  } else {
    bytes_per_second_ = source_bytes_ / seconds;
    in_trial_ = static_cast<double>(missing_bytes) > bytes_per_second_ * to_seconds(first_pause);
    ends_ = now + (in_trial_ ? trial_time() : pause_);
    challenged_.clear();
    rivals_.clear();
  }
  began_ = now;
  source_bytes_ = rival_bytes_ = 0;
  return ends_;
}

void Sources::end_trial(double seconds, TimePoint now) {
  // Only whole chunks count, so the source may have been about to deliver one more.
  const double to_beat = std::max(bytes_per_second_ * seconds, source_bytes_) + chunk_bytes_;
  if (rival_bytes_ > winning_margin * to_beat) {
    log_debug("a subscriber goes over to a rival with {:.0f} B/s, from a source with {:.0f} B/s",
              rival_bytes_ / seconds, bytes_per_second_);
    for (const std::uint64_t source : challenged_) beaten_until_[source] = now + beaten_time;
    for (const std::uint64_t rival : rivals_) beaten_until_.erase(rival);
    forget_choices();
    return begin(now);
  }
  in_trial_ = false;
  ++lost_trials_;
  pause_ = std::min(2 * pause_, longest_pause);
  ends_ = now + pause_;
}

Sources::Choice Sources::choose(std::uint32_t shard, const std::set<WireId>& lacking) {
  std::vector<std::pair<const Contact*, SourceState>> ranked;
  const auto consider = [&](const Contact& each) {
    if (each.id != 0) ranked.emplace_back(&each, io_.state_of(each.id));
  };
  std::ranges::for_each(neighbours_, consider);
  if (shard < publishers_.size()) consider(publishers_[shard]);

  Choice choice;
  if (!ranked.empty() && ranked.back().second.wire == 0) choice.out_of_reach = ranked.back().first;
  std::erase_if(ranked, [&](const auto& entry) {
    const SourceState& state = entry.second;
    return state.wire == 0 ? !state.is_new : state.is_quiet || lacking.contains(state.wire);
  });
  WireId& chosen = chosen_[shard];
  std::ranges::stable_sort(ranked, {}, [&](const auto& entry) {
    return std::tuple(chosen == 0 || entry.second.wire != chosen,
                      beaten_until_.contains(entry.first->id), entry.second.is_relayed);
  });
  choice.is_exhausted = ranked.empty();
  if (ranked.empty()) return choice;
  // It waits for one that is new, or the publisher would serve all who join at once.
  choice.source = chosen = ranked.front().second.wire;
  if (in_trial_ && ranked.size() > 1) {
    const std::size_t rival = 1 + lost_trials_ % (ranked.size() - 1);
    choice.rival = ranked[rival].second.wire;
    rivals_.insert(ranked[rival].first->id);
    for (const auto& entry : std::span(ranked).first(rival)) challenged_.insert(entry.first->id);
  }
  return choice;
}

}  // namespace ferrule::publishing
