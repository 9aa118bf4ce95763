#include "master/topology/zone_map.h"

#include <algorithm>
#include <bitset>
#include <numeric>

#include "master/topology/scale.h"

namespace ferrule {
namespace {

/// That of a zone whose own round trip is not known, since it has one host.
constexpr std::uint8_t shortest_class = 1;

/// A queue can only have made one of the two longer.
std::uint8_t shorter_of(std::uint8_t one, std::uint8_t other) {
  return one == 0 || other == 0 ? std::max(one, other) : std::min(one, other);
}

}  // namespace

bool ZoneMap::Relation::is_far() const {
  return std::chrono::microseconds(figure_of(shorter_of(out, in))) >= near_round_trip;
}

ZoneMap::ZoneMap(const Epoch& epoch) : last_(std::max<std::size_t>(epoch.zones.size(), 1)) {
  for (const Member& member : epoch.members) {
    const Id id = epoch.zones.empty() ? 1 : member.zone + 1;
    zones_.try_emplace(id, Entry{.advertises = member.advertises, .reach = {{id, shortest_class}}});
    join(member.id, id);
  }
  if (epoch.zones.empty()) return;
  for (auto& [id, entry] : zones_) {
    const Zone& zone = epoch.zones[id - 1];
    for (const auto& other : zones_) entry.reach[other.first] = zone.class_to(other.first - 1);
    entry.outer_bytes_per_second = zone.outer_bytes_per_second;
    entry.inner_bytes_per_second = zone.inner_bytes_per_second;
  }
}

ZoneMap::Id ZoneMap::zone_of(PeerId peer) const {
  const auto found = zone_of_.find(peer);
  return found == zone_of_.end() ? 0 : found->second;
}

ZoneMap::Relation ZoneMap::between(Id from, Id to) const {
  return {zones_.at(from).reach.at(to), zones_.at(to).reach.at(from)};
}

ZoneMap::Id ZoneMap::place(const Member& peer, const std::map<Id, Relation>& relations) {
  for (const auto& [id, relation] : relations) {
    Entry& zone = zones_.at(id);
    const auto is_shared = [this, id = id](const auto& entry) {
      const Relation theirs = between(id, entry.first);
      return (theirs.out != 0) == (entry.second.out != 0) &&
             (theirs.in != 0) == (entry.second.in != 0);
    };
    if (!relation.is_neighbourly() || zone.advertises != peer.advertises ||
        !std::all_of(relations.begin(), relations.end(), is_shared)) {
      continue;
    }
    std::uint8_t& own = zone.reach.at(id);
    own = shorter_of(own == shortest_class ? 0 : own, shorter_of(relation.out, relation.in));
    join(peer.id, id);
    return id;
  }
  if (zones_.size() == max_zones) return 0;
  const Id founded = ++last_;
  Entry& zone = zones_[founded] = {.advertises = peer.advertises};
  zone.reach[founded] = shortest_class;
  for (const auto& [id, relation] : relations) {
    const std::uint8_t round_trip = shorter_of(relation.out, relation.in);
    zone.reach[id] = relation.out != 0 ? round_trip : 0;
    zones_.at(id).reach[founded] = relation.in != 0 ? round_trip : 0;
  }
  join(peer.id, founded);
  return founded;
}

void ZoneMap::join(PeerId peer, Id zone) {
  zones_.at(zone).peers.push_back(peer);
  zone_of_[peer] = zone;
}

bool ZoneMap::split(const std::set<PeerId>& leavers) {
  const Id old = zone_of(*leavers.begin());
  if (zones_.size() == max_zones || leavers.size() == zones_.at(old).peers.size()) return false;
  const Id founded = ++last_;
  for (auto& [id, zone] : zones_) zone.reach[founded] = zone.reach.at(old);
  (zones_[founded] = zones_.at(old)).peers.clear();
  for (const PeerId peer : leavers) {
    remove(peer);
    join(peer, founded);
  }
  return true;
}

void ZoneMap::assume_closed(PeerId peer) {
  split({peer});
  const Id own = zone_of(peer);
  if (zones_.at(own).peers.size() > 1) return;
  for (auto& [id, zone] : zones_) {
    if (id != own && zones_.at(own).reach.at(id) != 0) zone.reach.at(own) = 0;
  }
}

void ZoneMap::remove(PeerId peer) {
  const auto place = zone_of_.extract(peer);
  if (!place) return;
  std::vector<PeerId>& peers = zones_.at(place.mapped()).peers;
  std::erase(peers, peer);
  if (!peers.empty()) return;
  zones_.erase(place.mapped());
  for (auto& [id, zone] : zones_) zone.reach.erase(place.mapped());
}

void ZoneMap::note_rate(Id one, Id other, std::uint64_t bytes_per_second) {
  // What a pair has carried, each of its ends can carry at the least.
  for (const Id id : {one, other}) {
    Entry& zone = zones_.at(id);
    std::uint64_t& rate = one == other ? zone.inner_bytes_per_second : zone.outer_bytes_per_second;
    rate = std::max(rate, figure_of(class_of(bytes_per_second)));
  }
}

std::map<ZoneMap::Id, ZoneMap::Id> ZoneMap::stranded(const std::set<Id>& seated,
                                                     const std::set<Id>& waiting) const {
  std::vector<Id> ids(seated.begin(), seated.end());
  ids.insert(ids.end(), waiting.begin(), waiting.end());
  std::vector<std::bitset<max_zones>> dials(ids.size());
  std::vector<std::size_t> partners(ids.size());
  for (std::size_t from = 0; from < ids.size(); ++from) {
    const auto& reach = zones_.at(ids[from]).reach;
    for (std::size_t to = 0; to < ids.size(); ++to) {
      dials[from][to] = reach.at(ids[to]) != 0;
    }
  }
  for (std::size_t other = 0; other < ids.size(); ++other) {
    const std::size_t peers = zones_.at(ids[other]).peers.size();
    for (std::size_t one = 0; one < ids.size(); ++one) {
      partners[one] += dials[one][other] || dials[other][one] ? peers : 0;
    }
  }
  // Of two that have no way, the one with fewer partners stays out, and else the younger.
  std::vector<std::size_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(
      order.begin() + std::ssize(seated), order.end(),
      [&](std::size_t one, std::size_t other) { return partners[one] > partners[other]; });

  std::map<Id, Id> result;
  std::bitset<max_zones> relays;
  relays.set();
  // One that goes may have been the relay of others, so we look again until nobody goes.
  for (std::size_t before = 0; std::exchange(before, order.size()) != order.size();) {
    for (auto one = order.begin() + std::ssize(seated); one != order.end();) {
      const auto other = std::find_if(order.begin(), one, [&](std::size_t earlier) {
        return !dials[*one][earlier] && !dials[earlier][*one] &&
               (dials[*one] & dials[earlier] & relays).none();
      });
      if (other == one) {
        ++one;
        continue;
      }
      result[ids[*one]] = ids[*other];
      relays[*one] = false;
      one = order.erase(one);
    }
  }
  return result;
}

void ZoneMap::write(Epoch& epoch) const {
  std::map<Id, std::uint32_t> numbers;
  for (const Member& member : epoch.members) numbers[zone_of(member.id)] = 0;
  epoch.zones.clear();
  for (auto& [id, number] : numbers) {
    const Entry& entry = zones_.at(id);
    number = static_cast<std::uint32_t>(epoch.zones.size());
    Zone& zone = epoch.zones.emplace_back(
        Zone{{}, entry.outer_bytes_per_second, entry.inner_bytes_per_second});
    for (const auto& other : numbers) zone.reach += static_cast<char>(entry.reach.at(other.first));
  }
  for (Member& member : epoch.members) member.zone = numbers.at(zone_of(member.id));
}

}  // namespace ferrule
