#include "master/core/topic.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace ferrule {
namespace {

using Followers = std::span<const Follow* const>;

bool holds(const Follow& follower, const Edition& edition) {
  return follower.shards == 0 && edition.sequence != 0 && follower.held.has_content_of(edition);
}

/// The latest revision that all shards offer, if any. Its sequence is its last stamp.
Edition common_offer(Followers publishers) {
  if (publishers.empty() || std::ranges::count(publishers, nullptr) > 0) return {};
  const std::vector<SnapshotOffer>& leading = publishers.front()->offers;
  for (auto first = leading.rbegin(); first != leading.rend(); ++first) {
    Edition edition{1, first->revision};
    for (const Follow* publisher : publishers) {
      const std::vector<SnapshotOffer>& offers = publisher->offers;
      const auto offer =
          std::find_if(offers.rbegin(), offers.rend(),
                       [&](const SnapshotOffer& each) { return each.revision == first->revision; });
      if (offer == offers.rend()) break;
      edition.roots.push_back(offer->root);
      edition.sequence = std::max(edition.sequence, offer->stamp_us);
    }
    if (edition.roots.size() == publishers.size()) return edition;
  }
  return {};
}

/// The subscribers by their index. Those of the publisher's site come first, and those of one site
/// or host stay together. What they hold plays no part, or one that finishes would send those
/// behind it to other sources.
std::vector<std::size_t> lay_chain(Followers followers, const Follow* publisher) {
  std::map<std::string_view, std::size_t> sites;
  std::map<std::uint64_t, std::size_t> hosts;
  if (publisher != nullptr) sites.emplace(publisher->site, 0), hosts.emplace(publisher->host, 0);
  std::vector<std::tuple<bool, std::size_t, std::size_t, std::size_t>> places;
  for (std::size_t index = 0; index < followers.size(); ++index) {
    const Follow& each = *followers[index];
    if (each.shards != 0) continue;
    places.emplace_back(each.was_stranded, sites.emplace(each.site, sites.size()).first->second,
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

/// What a subscriber holds wins over an earlier offer, such as that of a publisher that was
/// replaced while it was away.
Edition choose_edition(Edition offered, Followers followers) {
  for (const Follow* each : followers) {
    if (each->shards == 0 && each->held.sequence > offered.sequence) offered = each->held;
  }
  return offered;
}

}  // namespace

std::vector<Bulletin> bulletins_for(Followers followers) {
  std::vector<const Follow*> publishers;
  for (const Follow* each : followers) {
    if (each->shards == 0) continue;
    publishers.resize(each->shards);
    publishers[each->shard] = each;
  }
  const Edition offered = common_offer(publishers);
  const Edition edition = choose_edition(offered, followers);
  std::vector<Contact> origins;
  origins.reserve(publishers.size());
  for (const Follow* each : publishers) origins.push_back(each ? each->self : Contact());

  const std::vector<std::size_t> chain =
      lay_chain(followers, publishers.empty() ? nullptr : publishers.front());
  const auto holder = std::ranges::find_if(
      chain, [&](std::size_t index) { return holds(*followers[index], edition); });
  // Without the publishers, the start of the chain may have to ask one who is further down.
  const bool needs_holder = holder != chain.end() && !offered.has_content_of(edition);

  std::vector<Bulletin> bulletins(followers.size());
  for (std::size_t index = 0; index < followers.size(); ++index) {
    bulletins[index] = {followers[index]->serial, edition};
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
    // One that holds nothing has no patches to pass on.
    neighbours = look_back(holds_any ? holders_before : before);
    if (needs_holder && !holds(subscriber, edition) &&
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
