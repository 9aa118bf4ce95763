#include "master/core/topic.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <tuple>

namespace ferrule {
namespace {

using Followers = std::span<const Follow* const>;

bool holds(const Follow& follower, const Edition& edition) {
  return follower.shards == 0 && edition.sequence != 0 && follower.held.has_content_of(edition);
}

/// The latest revision that all shards offer, with the earliest sequence that it may have.
std::optional<Edition> common_offer(Followers publishers) {
  if (publishers.empty() || std::ranges::count(publishers, nullptr) > 0) return std::nullopt;
  const std::vector<SnapshotOffer>& leading = publishers.front()->offers;
  for (auto first = leading.rbegin(); first != leading.rend(); ++first) {
    Edition edition{first->stamp_us, first->revision};
    for (const Follow* publisher : publishers) {
      const std::vector<SnapshotOffer>& offers = publisher->offers;
      const auto offer =
          std::find_if(offers.rbegin(), offers.rend(),
                       [&](const SnapshotOffer& each) { return each.revision == first->revision; });
      if (offer != offers.rend()) edition.roots.push_back(offer->root);
    }
    if (edition.roots.size() == publishers.size()) return edition;
  }
  return std::nullopt;
}

/// The subscribers by their index. Those of the publisher's site come first, and those of one site
/// or host stay together. Within a site the ones that hold nothing come last, since they have no
/// patches to pass on.
std::vector<std::size_t> lay_chain(Followers followers, const Follow* publisher) {
  std::map<std::string_view, std::size_t> sites;
  std::map<std::uint64_t, std::size_t> hosts;
  if (publisher != nullptr) sites.emplace(publisher->site, 0), hosts.emplace(publisher->host, 0);
  std::vector<std::tuple<std::size_t, bool, std::size_t, std::size_t>> places;
  for (std::size_t index = 0; index < followers.size(); ++index) {
    const Follow& each = *followers[index];
    if (each.shards != 0) continue;
    places.emplace_back(sites.emplace(each.site, sites.size()).first->second,
                        each.held.sequence == 0,
                        hosts.emplace(each.host, hosts.size()).first->second, index);
  }
  std::ranges::sort(places);
  std::vector<std::size_t> chain;
  chain.reserve(places.size());
  for (const auto& place : places) chain.push_back(std::get<3>(place));
  return chain;
}

/// At growing distances, so that a row of slow or frozen subscribers can be passed too.
std::vector<Contact> look_back(Followers before) {
  std::vector<Contact> contacts;
  for (const std::size_t distance : {1, 2, 4, 16}) {
    if (distance <= before.size()) contacts.push_back(before[before.size() - distance]->self);
  }
  return contacts;
}

}  // namespace

void Topic::choose_edition(Followers publishers, Followers followers) {
  const Edition* best_held = nullptr;
  for (const Follow* each : followers) {
    highest_sequence_ = std::max(highest_sequence_, each->held.sequence);
    if (each->shards == 0 && each->held.sequence > (best_held ? best_held->sequence : 0)) {
      best_held = &each->held;
    }
  }
  // The publishers' word counts, whatever a subscriber has from an earlier one.
  const std::optional<Edition> offered = common_offer(publishers);
  if (!offered) {
    edition_ = best_held != nullptr ? *best_held : Edition();
  } else if (!offered->has_content_of(edition_)) {
    edition_ = *offered;
    edition_.sequence = std::max(offered->sequence, highest_sequence_ + 1);
  }
  const auto is_contested = [&](const Follow* each) {
    return each->shards == 0 && each->held.sequence != 0 &&
           each->held.sequence >= edition_.sequence && !each->held.has_content_of(edition_);
  };
  if (std::ranges::any_of(followers, is_contested)) edition_.sequence = highest_sequence_ + 1;
  highest_sequence_ = std::max(highest_sequence_, edition_.sequence);
}

std::vector<Bulletin> Topic::advance(Followers followers) {
  std::vector<const Follow*> publishers;
  for (const Follow* each : followers) {
    if (each->shards == 0) continue;
    publishers.resize(each->shards);
    publishers[each->shard] = each;
  }
  choose_edition(publishers, followers);
  std::vector<Contact> origins;
  origins.reserve(publishers.size());
  for (const Follow* each : publishers) origins.push_back(each ? each->self : Contact());

  const std::vector<std::size_t> chain =
      lay_chain(followers, publishers.empty() ? nullptr : publishers.front());
  const auto holder = std::ranges::find_if(
      chain, [&](std::size_t index) { return holds(*followers[index], edition_); });
  // Without the publishers, the start of the chain may have to ask one who is further down.
  const bool needs_holder = holder != chain.end() && !common_offer(publishers);

  std::vector<Bulletin> bulletins(followers.size());
  for (std::size_t index = 0; index < followers.size(); ++index) {
    bulletins[index] = {followers[index]->serial, edition_};
    if (followers[index]->shards == 0) continue;
    bulletins[index].subscribers = chain.size();
    bulletins[index].is_delivered = holder != chain.end();
  }
  std::vector<const Follow*> before;
  std::vector<const Follow*> holders_before;
  for (const std::size_t index : chain) {
    const Follow& subscriber = *followers[index];
    const bool holds_any = subscriber.held.sequence != 0;
    std::vector<Contact>& neighbours = bulletins[index].neighbours;
    neighbours = look_back(holds_any ? holders_before : before);
    if (needs_holder && !holds(subscriber, edition_) &&
        std::ranges::count(neighbours, followers[*holder]->self) == 0) {
      neighbours.push_back(followers[*holder]->self);
    }
    bulletins[index].publishers = origins;
    before.push_back(&subscriber);
    if (holds_any) holders_before.push_back(&subscriber);
  }
  return bulletins;
}

}  // namespace ferrule
