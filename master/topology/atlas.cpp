#include "master/topology/atlas.h"

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "master/topology/chart.h"
#include "master/topology/scale.h"

namespace ferrule {
namespace {

constexpr std::size_t max_trials_of_a_peer = 64;
constexpr std::size_t max_newcomers_on_trial = 128;
/// A newcomer that is likely to found a zone tries so many others of its kind at once. Otherwise
/// each new zone would cost all who come after it one more round of trials.
constexpr std::size_t max_contacts_ahead = 16;
/// A newcomer that a zone cannot dial depends on dialling in. Perhaps only some of the zone's hosts
/// have a port open to it, so it tries up to this many.
constexpr std::size_t max_hosts_tried = 32;

std::string door_of(const Member& peer) {
  return fmt::format("{} {}", peer.host, peer.address.substr(0, peer.address.rfind(':')));
}

std::string in_brackets(const std::string& text) { return text.empty() ? "" : " (" + text + ")"; }

}  // namespace

Atlas::Atlas(bool master_relays, std::uint64_t first_id, const Epoch* epoch)
    : master_relays_(master_relays), last_id_(first_id) {
  if (epoch == nullptr) return;
  zones_ = ZoneMap(*epoch);
  for (const Member& member : epoch->members) add(member, 0, true);
}

// Who is there.

void Atlas::add(const Member& peer, Line line, bool is_member) {
  const Peer& added = peers_[peer.id] = {peer, door_of(peer), line, is_member};
  is_member ? void(doors_.emplace(added.door, peer.id)) : void(waiting_.insert(peer.id));
  changed_ = true;
}

void Atlas::close_door(PeerId peer) {
  const auto [first, last] = doors_.equal_range(peers_.at(peer).door);
  const auto door = std::find_if(first, last, [&](const auto& one) { return one.second == peer; });
  if (door != last) doors_.erase(door);
}

void Atlas::remove(PeerId peer) {
  cancel_trials(peer);
  close_door(peer);
  zones_.remove(peer);
  waiting_.erase(peer);
  ready_.erase(peer);
  peers_.erase(peer);
}

void Atlas::cancel_trials(PeerId peer) {
  changed_ = true;
  if (peers_.at(peer).trials == 0) return;
  std::erase_if(trials_, [&](const auto& entry) {
    const Trial& trial = entry.second;
    if (trial.newcomer != peer && trial.other != peer) return false;
    peers_.at(trial.newcomer).contacts.erase(trial.other);
    --peers_.at(trial.newcomer).trials;
    --peers_.at(trial.other).trials;
    return true;
  });
}

void Atlas::begin_epoch(const Epoch& epoch) {
  std::set<PeerId> gone;
  for (const auto& [id, peer] : peers_) {
    if (peer.is_member) gone.insert(id);
  }
  for (const Member& member : epoch.members) {
    gone.erase(member.id);
    waiting_.erase(member.id);
    ready_.erase(member.id);
    // It may have lost its line by the time that it is seated.
    if (!std::exchange(peers_.at(member.id).is_member, true)) set_line(member.id, 0);
  }
  for (const PeerId peer : gone) remove(peer);
  changed_ = true;
}

/// The answers that were due on its old line are lost.
void Atlas::set_line(PeerId member, Line line) {
  if (std::exchange(peers_.at(member).line, line) != line) cancel_trials(member);
}

void Atlas::on_moved(const Member& member) {
  cancel_trials(member.id);
  close_door(member.id);
  Peer& peer = peers_.at(member.id);
  peer.self.address = member.address;
  peer.door = door_of(member);
  doors_.emplace(peer.door, member.id);
  zones_.assume_closed(member.id);
  judged_ = {};
}

void Atlas::take_roll(std::span<const Arrival> waiting) {
  std::set<PeerId> gone = waiting_;
  for (const auto& [peer, line] : waiting) {
    gone.erase(peer->id);
    const auto known = peers_.find(peer->id);
    if (known != peers_.end() && (known->second.is_member || known->second.line == line)) continue;
    if (known != peers_.end()) remove(peer->id);
    add(*peer, line, false);
  }
  for (const PeerId peer : gone) remove(peer);
}

// The trials.

bool Atlas::is_free(PeerId peer) const {
  return peers_.at(peer).line != 0 && peers_.at(peer).trials < max_trials_of_a_peer;
}

void Atlas::start_trial(const Trial& trial, Orders& orders) {
  Peer& dialler = peers_.at(trial.newcomer_dials ? trial.newcomer : trial.other);
  Peer& target = peers_.at(trial.newcomer_dials ? trial.other : trial.newcomer);
  ++dialler.trials;
  ++target.trials;
  trials_.emplace(++last_id_, trial);
  orders.dials.emplace_back(dialler.line, TrialDial{last_id_, target.self, trial.measures_rate});
}

void Atlas::start_contact(Peer& newcomer, PeerId other, Orders& orders) {
  newcomer.contacts[other] = {};
  for (const bool newcomer_dials : {true, false}) {
    start_trial({newcomer.self.id, other, newcomer_dials, false}, orders);
  }
}

void Atlas::on_result(PeerId dialler, const TrialResult& result) {
  const auto found = trials_.find(result.id);
  if (found == trials_.end()) return;
  const Trial trial = found->second;
  if (dialler != (trial.newcomer_dials ? trial.newcomer : trial.other)) return;
  trials_.erase(found);
  changed_ = true;
  Peer& newcomer = peers_.at(trial.newcomer);
  Peer& other = peers_.at(trial.other);
  --newcomer.trials;
  --other.trials;
  if (trial.measures_rate) {
    return zones_.note_rate(zones_.zone_of(trial.newcomer), zones_.zone_of(trial.other),
                            result.bytes_per_second);
  }
  if (result.round_trip_us == 0) {
    Peer& target = trial.newcomer_dials ? other : newcomer;
    target.fault = printable(result.fault.substr(0, 2 * max_name_bytes));
    log_debug("{} cannot dial {} at {}: {}", peers_.at(dialler).self.name, target.self.name,
              target.self.address, target.fault);
  }
  const auto contact = newcomer.contacts.find(trial.other);
  if (contact == newcomer.contacts.end()) return;
  auto& [relation, unanswered] = contact->second;
  (trial.newcomer_dials ? relation.out : relation.in) = class_of(result.round_trip_us);
  --unanswered;
}

// Placing.

bool Atlas::place_by_door(const Peer& newcomer) {
  const auto neighbour = doors_.find(newcomer.door);
  if (neighbour == doors_.end()) return false;
  zones_.join(newcomer.self.id, zones_.zone_of(neighbour->second));
  return true;
}

/// Until it has `wanted` contacts on as many hosts. False if it has, or if there are no more.
bool Atlas::contact_zone(Peer& newcomer, ZoneMap::Id zone, std::span<const PeerId> tried,
                         std::size_t wanted, Orders& orders) {
  std::set<std::string_view> doors;
  for (const PeerId other : tried) doors.insert(peers_.at(other).door);
  const std::vector<PeerId>& peers = zones_.all().at(zone).peers;
  const std::size_t first = last_id_ / 2;
  bool has_untried = false;
  for (std::size_t step = 0; step < peers.size() && doors.size() < wanted; ++step) {
    const PeerId other = peers[(first + step) % peers.size()];
    if (doors.contains(peers_.at(other).door)) continue;
    has_untried = true;
    if (!is_free(newcomer.self.id)) break;
    if (!is_free(other)) continue;
    start_contact(newcomer, other, orders);
    doors.insert(peers_.at(other).door);
  }
  return has_untried;
}

/// If the hosts that the newcomer has tried differ, the smallest kind gets a zone of its own.
bool Atlas::split_zone(const Peer& newcomer, std::span<const PeerId> tried) {
  std::map<std::pair<bool, bool>, std::vector<PeerId>> kinds;
  for (const PeerId other : tried) {
    const ZoneMap::Relation relation = newcomer.contacts.at(other).relation;
    kinds[{relation.out == 0, relation.in == 0}].push_back(other);
  }
  if (kinds.size() == 1) return false;
  const auto size_of = [](const auto& kind) { return kind.second.size(); };
  std::set<PeerId> leavers;
  for (const PeerId other : std::ranges::min_element(kinds, {}, size_of)->second) {
    const auto [first, last] = doors_.equal_range(peers_.at(other).door);
    for (auto door = first; door != last; ++door) {
      if (zones_.zone_of(door->second) == zones_.zone_of(other)) leavers.insert(door->second);
    }
  }
  const bool is_split = zones_.split(leavers);
  changed_ = changed_ || is_split;
  return is_split;
}

bool Atlas::place(Peer& newcomer, Orders& orders) {
  std::map<ZoneMap::Id, std::vector<PeerId>> contacts;
  for (const auto& [other, contact] : newcomer.contacts) {
    contacts[zones_.zone_of(other)].push_back(other);
  }
  const auto is_open = [&](PeerId other) { return newcomer.contacts.at(other).unanswered > 0; };
  const auto dials_in = [&](PeerId other) { return newcomer.contacts.at(other).relation.in != 0; };
  std::map<ZoneMap::Id, ZoneMap::Relation> relations;
  std::map<ZoneMap::Id, PeerId> partners;
  for (const auto& [zone, entry] : zones_.all()) {
    const std::vector<PeerId>& tried = contacts[zone];
    if (std::ranges::any_of(tried, is_open)) continue;
    const std::size_t wanted = std::ranges::all_of(tried, dials_in) ? 1 : max_hosts_tried;
    if (contact_zone(newcomer, zone, tried, wanted, orders)) continue;
    if (split_zone(newcomer, tried)) return false;
    partners[zone] = tried.front();
    relations[zone] = newcomer.contacts.at(tried.front()).relation;
  }
  if (relations.size() < zones_.all().size()) return false;
  if (zones_.place(newcomer.self, relations) == 0) {
    orders.refusals.emplace_back(
        newcomer.line, fmt::format("was refused: a group spans at most {} networks", max_zones));
  } else if (!newcomer.self.fixed_topology) {
    measure_rate(newcomer, partners, orders);
  }
  return true;
}

/// Only in a group that spans a distance, and once for each zone: its first peer measures the way
/// out, and its second host the way within.
void Atlas::measure_rate(const Peer& newcomer, const std::map<ZoneMap::Id, PeerId>& partners,
                         Orders& orders) {
  const ZoneMap::Id own = zones_.zone_of(newcomer.self.id);
  // With the youngest, so that zones that are founded together do not share one partner's link.
  const auto far = std::find_if(partners.rbegin(), partners.rend(), [&](const auto& partner) {
    return zones_.between(own, partner.first).is_far();
  });
  if (far == partners.rend()) return;
  const bool is_measured = zones_.all().at(own).inner_bytes_per_second != 0 ||
                           std::any_of(trials_.begin(), trials_.end(), [&](const auto& entry) {
                             const Trial& trial = entry.second;
                             return trial.measures_rate && zones_.zone_of(trial.newcomer) == own &&
                                    zones_.zone_of(trial.other) == own;
                           });
  const PeerId other = partners.contains(own) ? partners.at(own) : far->second;
  if (is_measured || peers_.at(other).line == 0) return;
  start_trial({newcomer.self.id, other, newcomer.contacts.at(other).relation.out != 0, true},
              orders);
}

bool Atlas::place_all(std::span<const Arrival> waiting, TimePoint now, Orders& orders) {
  std::set<std::string_view> doors_on_trial;
  std::vector<PeerId> strangers;  // They have met a zone that is not theirs.
  for (const Arrival& arrival : waiting) {
    const PeerId id = arrival.peer->id;
    Peer& newcomer = peers_.at(id);
    if (zones_.zone_of(id) != 0 || doors_on_trial.contains(newcomer.door)) continue;
    if (newcomer.second_try > now) {
      next_ = std::min(next_, *newcomer.second_try);
      doors_on_trial.insert(newcomer.door);
      continue;
    }
    const std::size_t zones_before = zones_.all().size();
    if (place_by_door(newcomer) ||
        (doors_on_trial.size() < max_newcomers_on_trial && place(newcomer, orders))) {
      if (zones_.zone_of(id) != 0) doors_.emplace(newcomer.door, id);
      newcomer.contacts.clear();
      judged_ = {};
      // Those before it have yet to meet the new zone.
      changed_ = changed_ || zones_.all().size() != zones_before;
      continue;
    }
    doors_on_trial.insert(newcomer.door);
    if (std::none_of(newcomer.contacts.begin(), newcomer.contacts.end(), [](const auto& entry) {
          return entry.second.unanswered == 0 && !entry.second.relation.is_neighbourly();
        })) {
      continue;
    }
    for (const PeerId other : strangers) {
      if (!newcomer.contacts.contains(other) && is_free(id) && is_free(other)) {
        start_contact(newcomer, other, orders);
      }
    }
    if (strangers.size() < max_contacts_ahead) strangers.push_back(id);
  }
  return !doors_on_trial.empty();
}

// Admitting and refusing.

void Atlas::find_ready() {
  ready_.clear();
  if (waiting_.empty()) return;
  std::set<ZoneMap::Id> unready{0};
  for (const auto& [id, trial] : trials_) {
    if (trial.measures_rate) unready.insert(zones_.zone_of(trial.newcomer));
  }
  std::set<ZoneMap::Id> seated;
  std::set<ZoneMap::Id> waiting;
  for (const auto& [id, zone] : zones_.all()) {
    if (std::any_of(zone.peers.begin(), zone.peers.end(),
                    [&](PeerId peer) { return peers_.at(peer).is_member; })) {
      seated.insert(id);
    } else if (!unready.contains(id)) {
      waiting.insert(id);
    }
  }
  // Most results place nobody, and this takes the square of the number of zones.
  if (auto zones = std::pair(seated, waiting); judged_ != zones) {
    judged_ = std::move(zones);
    stranded_.clear();
    if (!master_relays_ && !waiting.empty()) stranded_ = zones_.stranded(seated, waiting);
  }
  for (const PeerId peer : waiting_) {
    const ZoneMap::Id zone = zones_.zone_of(peer);
    if (!unready.contains(zone) && !stranded_.contains(zone)) ready_.insert(peer);
  }
}

void Atlas::turn_away(std::size_t min_peers, TimePoint now, Orders& orders) {
  const auto refuse = [&](const Peer& peer, const Peer& other) {
    orders.refusals.emplace_back(
        peer.line,
        fmt::format("was refused: it cannot dial {} at {}{}, and cannot be dialled at {}{}; {}",
                    other.self.name, other.self.address, in_brackets(other.fault),
                    peer.self.address, in_brackets(peer.fault), advice_for(peer.self)));
  };
  std::vector<Peer> again;
  for (const auto& [zone, beyond] : stranded_) {
    const Peer& other = peers_.at(zones_.all().at(beyond).peers.front());
    for (const PeerId id : zones_.all().at(zone).peers) {
      const Peer& peer = peers_.at(id);
      peer.second_try ? refuse(peer, other) : again.push_back(peer);
    }
  }
  // Founders that are no more than those who go may just as well be at fault, and would wait in
  // vain.
  if (again.empty() && waiting_.size() == peers_.size() && ready_.size() < min_peers &&
      2 * ready_.size() <= waiting_.size()) {
    const Peer& other = peers_.at(zones_.all().at(stranded_.begin()->first).peers.front());
    for (const PeerId id : ready_) refuse(peers_.at(id), other);
  }
  // The fault may pass, or a peer with an open port may be about to come.
  for (const Peer& peer : again) {
    remove(peer.self.id);
    add(peer.self, peer.line, false);
    peers_.at(peer.self.id).second_try = now + peer.self.timeout() / 2;
  }
}

Atlas::Orders Atlas::advance(std::span<const Arrival> waiting, std::size_t min_peers,
                             TimePoint now) {
  Orders orders;
  take_roll(waiting);
  while (orders.refusals.empty() && (std::exchange(changed_, false) || next_ <= now)) {
    next_ = never;
    const bool is_busy = place_all(waiting, now, orders) || !trials_.empty();
    find_ready();
    const bool is_complete = waiting_.size() < peers_.size() || waiting_.size() >= min_peers;
    if (!waiting_.empty() && !stranded_.empty() && !is_busy && is_complete)
      turn_away(min_peers, now, orders);
  }
  orders.next = next_;
  return orders;
}

void Atlas::chart(Epoch& epoch) const {
  zones_.write(epoch);
  chart_sites(epoch);
}

}  // namespace ferrule
