#include <algorithm>

#include "tests/simulator/judge.h"

namespace ferrule::simulator {
namespace {

using Cause = EpochReport::Cause;

/// After a fault has ended, a peer may need this long to notice, reconnect and hear its fate.
constexpr Duration aftermath = 3 * peer_timeout;

/// The longest that a silent link goes unnoticed, with a margin for the verdict.
constexpr Duration link_detection = 7 * peer_timeout / 4;

/// With its inquiry, a link that keeps failing takes this long to end each epoch.
constexpr Duration link_trial = link_detection + 3 * peer_timeout / 4;
/// The most epochs that it may end before something is done about it.
constexpr int link_trials = 7;

bool mentions(std::string_view text, std::string_view words) {
  return text.find(words) != std::string_view::npos;
}

/// Single faults can by chance hit the links of one peer in so many epochs in a row, and for so
/// long, that they amount to a sickness.
bool keeps_losing_links(const Dossier& peer, TimePoint now) {
  int epochs = 0;
  std::set<PeerId> ends;
  TimePoint since = now;
  for (const EpochRecord* record = peer.epoch;
       record != nullptr && record->link_broken && record->accused.contains(peer.id);
       record = record->parent) {
    ++epochs;
    ends.insert(record->accused.begin(), record->accused.end());
    since = record->first_accused_at;
  }
  return epochs >= 6 && ends.size() > 2 && now - since >= peer_timeout;
}

bool are_in_line(const EpochRecord& one, const EpochRecord& other) {
  return one.history == other.history && (one.descends_from(other) || other.descends_from(one));
}

bool is_newcomer(const Dossier& peer) {
  if (peer.epoch == nullptr) return true;
  const Epoch& epoch = *peer.epoch->epoch;
  return epoch.members[epoch.rank_of(peer.id)].newcomer;
}

}  // namespace

Dossier& Judge::enrol(const Process& process) {
  return peers_.emplace_back(Dossier{peers_.size() + 1, &process});
}

void Judge::trouble_host(std::size_t host, TimePoint until) {
  troubled_until_[host] = std::max(troubled_until_[host].value_or(until), until);
}

void Judge::trouble_lines(TimePoint until) {
  steady_lines_ = false;
  disturb(until + aftermath);
}

void Judge::trouble_master(TimePoint until) {
  master_troubled_until_ = std::max(master_troubled_until_.value_or(until), until);
  trouble_lines(until);
}

bool Judge::troubled(const Dossier& peer, TimePoint since) const {
  return troubled_until_[peer.process->host] >= since - aftermath;
}

// What the masters decide.

bool Judge::on_verdict(const Process& master, const EpochPtr& epoch,
                       const std::set<PeerId>& presumed_dead) {
  const auto [entry, is_new] = epochs_.try_emplace(epoch->id);
  EpochRecord& record = entry->second;
  if (!is_new) {
    if (record.issuer != &master) world_.count(Counter::verdicts_relayed_by_successor);
    return false;
  }
  record = {epoch, nullptr, &histories_[epoch->lineage], &master, world_.now()};
  world_.count(Counter::epochs);
  if (epoch->members.size() == 1) world_.count(Counter::epochs_of_one);
  for (const Member& member : epoch->members) {
    // A peer that was lost while it waited has a whole timeout to show up.
    const Dossier& peer = dossier(member.id);
    if (peer.epoch == nullptr && (peer.gone || troubled(peer, world_.now()))) {
      disturb(world_.now() + peer_timeout);
    }
  }
  if (!world_.places.empty()) check_topology(*epoch);
  if (epoch->parent == 0) return false;

  EpochRecord& parent = *(record.parent = &epochs_.at(epoch->parent));
  if (parent.ended_at != never) world_.count(Counter::epochs_with_rival_verdicts);
  parent.ended_at = std::min(parent.ended_at, world_.now());
  for (const PeerId holder : parent.moved_on) {
    if (!troubled(dossier(holder), world_.now())) continue;
    record.has_hidden_rival = true;
    if (epoch->rank_of(holder) < 0) peers_[holder - 1].left_behind = true;
  }
  if (parent.issuer != &master) world_.count(Counter::epochs_by_successor);
  const auto is_troubled = [&](const Member& member) {
    return troubled(dossier(member.id), world_.now());
  };
  record.contested = may_be_contested(parent) &&
                     std::any_of(epoch->members.begin(), epoch->members.end(), is_troubled);
  if (!epoch->repairs.empty()) world_.count(Counter::repairs);
  if (!epoch->repairs.empty() && !parent.epoch->repairs.empty() &&
      epoch->repairs.front().call == parent.epoch->repairs.front().call) {
    if (epoch->roster != parent.epoch->roster) world_.count(Counter::repairs_after_a_second_death);
    if (parent.issuer != &master) world_.count(Counter::repairs_after_a_master_restart);
  }
  const auto is_same = [](const Member& a, const Member& b) { return a.id == b.id; };
  const std::vector<Member>& before = parent.epoch->members;
  if (std::equal(before.begin(), before.end(), epoch->members.begin(), epoch->members.end(),
                 is_same) != (epoch->roster == parent.epoch->roster)) {
    fail("belief", "the roster of epoch {} does not follow its members", epoch->number);
  }
  for (const PeerId peer : presumed_dead) {
    if (parent.epoch->rank_of(peer) >= 0) record.history->false_death = true;
  }
  check_laggards(record);
  if (!epoch->bypasses.empty()) world_.count(Counter::epochs_with_a_bypass);
  if (!epoch->impasse.reason.empty()) {
    check_impasse(record);
    for (const PeerId end : {epoch->impasse.one, epoch->impasse.other}) {
      peers_[end - 1].last_impasse = world_.now();
    }
  }
  return true;
}

/// A fault can make a trial fail, but nothing makes one pass, or shortens a round trip.
void Judge::check_topology(const Epoch& epoch) const {
  if (epoch.sites() > 1) world_.count(Counter::epochs_with_several_sites);
  const auto place_of = [&](int rank) {
    return world_.places[dossier(epoch.members[rank].id).process->host];
  };
  for (int one = 0; one < std::ssize(epoch.members); ++one) {
    for (int other = 0; other < std::ssize(epoch.members); ++other) {
      const Way way = epoch.planned_way(one, other);
      if (way.relay == Way::through_master) world_.count(Counter::epochs_with_the_master_as_relay);
      if (way.relay >= 0) world_.count(Counter::epochs_with_a_member_as_relay);
      const bool are_together = epoch.members[one].site_number == epoch.members[other].site_number;
      if (are_together && place_of(one).site != place_of(other).site) {
        fail("topology", "{} and {} are far apart, and on one site", epoch.describe(one),
             epoch.describe(other));
      }
      if (!way.is_relayed() && !place_of(way.dialler).can_dial(place_of(way.listener))) {
        fail("topology", "{} is to dial {}, and cannot", epoch.describe(way.dialler),
             epoch.describe(way.listener));
      }
    }
  }
}

bool Judge::has_bad_links(const Dossier& peer) const {
  return peer.unreachable || (!sick_hosts_.empty() && sick_hosts_[peer.process->host]);
}

/// A master may give a link up only if it has failed, and the healthy could not show whose fault
/// that is.
void Judge::check_impasse(const EpochRecord& record) const {
  const Epoch& epoch = *record.parent->epoch;
  const Impasse& impasse = record.epoch->impasse;
  record.history->had_impasse = true;
  if (!record.parent->accused.contains(impasse.one) ||
      !record.parent->accused.contains(impasse.other)) {
    fail("cause", "no link has failed, and yet {}", impasse.reason);
  }
  const auto is_untried = [&](PeerId end) {
    return epoch.members[epoch.rank_of(end)].newcomer &&
           record.epoch->first_call == epoch.first_call;
  };
  if ((is_untried(impasse.one) || is_untried(impasse.other)) &&
      !quorum_in_doubt(*record.parent, false, world_.now())) {
    fail("blame", "a newcomer makes the calls of members fail: {}", impasse.reason);
  }
  std::set<std::uint64_t> machines;
  std::size_t healthy = 0;
  for (const Member& member : epoch.members) {
    if (member.newcomer && !record.parent->committed) return;
    if (has_bad_links(dossier(member.id))) continue;
    ++healthy;
    machines.insert(member.machine);
  }
  if (provable_ && machines.size() > 1 && 2 * healthy >= epoch.members.size() &&
      !quorum_in_doubt(*record.parent, false, world_.now())) {
    fail("blame", "the healthy members could have gone on, and yet {}", impasse.reason);
  }
}

void Judge::check_laggards(const EpochRecord& record) const {
  for (const FailedCall& failed : record.epoch->failed_calls) {
    if (!failed.reason.starts_with("it timed out")) continue;
    for (const Member& member : record.epoch->members) {
      const Dossier& peer = dossier(member.id);
      if (peer.never_calls && peer.idle_before && peer.made <= failed.call &&
          (!mentions(failed.reason, "never made it") ||
           !quorum_in_doubt(*record.parent, false, peer.reported_at))) {
        fail("laggard", "{} never made call #{}, and stays", member.name, failed.call);
      }
    }
  }
}

void Judge::check_reasons(const Epoch& epoch, const Status& status) {
  EpochRecord& record = epochs_.at(epoch.id);
  std::set<PeerId> staying;
  for (const Member& member : epoch.members) staying.insert(member.id);
  for (const Member& member : record.parent->epoch->members) {
    if (staying.contains(member.id)) continue;
    const auto row =
        std::find_if(status.departures.rbegin(), status.departures.rend(),
                     [&](const StatusRow& other) { return other.name == member.name; });
    // The master remembers only so many.
    if (row == status.departures.rend() && status.departures.size() >= 256) continue;
    const std::string_view reason =
        row == status.departures.rend() ? std::string_view() : row->detail;
    if (reason == "left") {
      record.leavers.insert(member.id);
      world_.count(Counter::peers_left);
    } else if (mentions(reason, "connection to the master ended")) {
      world_.count(Counter::evicted_dead);
    } else if (mentions(reason, "was silent")) {
      world_.count(Counter::evicted_silent);
    } else if (mentions(reason, "cannot reach")) {
      world_.count(member.newcomer ? Counter::evicted_newcomer_for_link
                                   : Counter::evicted_for_link);
    } else if (mentions(reason, "never made call")) {
      world_.count(Counter::evicted_laggard);
    } else {
      fail("reason", "{} is not in epoch {}, and the master does not say why", member.name,
           epoch.number);
    }
  }
}

// What a peer hears and says.

void Judge::on_adopt(Dossier& peer, const Epoch& epoch) {
  world_.trace(peer.process->name, "enters epoch {} ({:04x})", epoch.number, epoch.id >> 48);
  const EpochRecord* before = std::exchange(peer.epoch, &epochs_.at(epoch.id));
  if (peer.epoch->parent != nullptr) peer.epoch->parent->moved_on.push_back(peer.id);
  peer.idle_before.reset();
  peer.left_behind = false;
  peer.confirmed_at = peer.reported_at = never;
  if (before == nullptr || before->link_broken || before->epoch->roster != epoch.roster) {
    peer.last_progress = world_.now();
  }
  if (before != nullptr) return;
  if (epoch.parent != 0) world_.count(Counter::newcomers_admitted);
  ModelCall& welcome = *peer.unfinished.front();
  welcome.position = epoch.first_call;
  peer.made = epoch.first_call + 1;
  note_position(peer, welcome);
}

void Judge::on_master_message(Dossier& peer, const Message& message) {
  const auto* reply = std::get_if<HeartbeatReply>(&message);
  if (reply && peer.epoch && reply->confirmed == peer.epoch->epoch->id) {
    peer.confirmed_at = std::min(peer.confirmed_at, world_.now());
  }
}

void Judge::on_peer_message(Dossier& peer, const Message& message) {
  if (const auto* heartbeat = std::get_if<Heartbeat>(&message)) {
    const auto last = std::exchange(peer.last_heartbeat, {{world_.now(), heartbeat->acknowledged}});
    if (last && last->second == heartbeat->acknowledged &&
        world_.now() - last->first < peer_timeout / 5) {
      fail("quiet master", "{} sends heartbeats out of turn", peer.process->name);
    }
  } else if (const auto* report = std::get_if<EpochReport>(&message)) {
    on_report(peer, *report);
  } else {
    if (std::holds_alternative<Detach>(message)) world_.count(Counter::peers_detached);
    if (peer.last_heartbeat && disturbed_until_ == TimePoint{}) {
      fail("quiet master", "{} reconnects though nothing is wrong", peer.process->name);
    }
    peer.last_heartbeat.reset();
  }
}

void Judge::on_report(Dossier& peer, const EpochReport& report) {
  EpochRecord& record = *peer.epoch;
  peer.reported_at = std::min(peer.reported_at, world_.now());
  if (!peer.idle_before && peer.unfinished.empty()) peer.idle_before = peer.made;
  record.admitting = record.admitting || report.cause == Cause::admit;
  if (disturbed_until_ == TimePoint{} && !record.admitting) {
    fail("quiet master", "{} reports though nothing is wrong", peer.process->name);
  }
  if (report.cause == Cause::timeout) {
    record.timed_out = std::max(record.timed_out.value_or(0), report.subject);
  } else if (report.cause == Cause::link_failed) {
    const Member& other = record.epoch->members[report.subject];
    record.accused.insert({peer.id, other.id});
    record.first_accused_at = std::min(record.first_accused_at, world_.now());
  }
}

// Who may be lost.

void Judge::on_death(Dossier& peer, bool noticed) {
  if (std::exchange(peer.gone, true)) return;
  peer.gone_in_silence = !noticed || troubled(peer, world_.now());
  disturb(world_.now() + peer_timeout);
}

void Judge::on_out(Dossier& peer, const Error& error) {
  world_.trace(peer.process->name, "is out: {}", error.message);
  const bool gave_up = mentions(error.message, "no verdict came");
  if (gave_up) world_.count(Counter::peers_gave_up);
  const bool came_back = mentions(error.message, "went on without it");
  if (came_back) world_.count(Counter::evicted_on_return);
  const bool wished = peer.aborted || (peer.leaving && error.code == ErrorCode::closed);
  // A verdict that admits a newcomer can be lost with its master, and the newcomer with it.
  const bool orphaned = (is_newcomer(peer) || peer.last_success == TimePoint{}) &&
                        master_troubled_until_ >= world_.now() - aftermath;
  const bool split = peer.epoch != nullptr && peer.epoch->history->false_death;
  const bool outvoted =
      came_back && peer.epoch != nullptr &&
      (peer.epoch->has_hidden_rival || (peer.left_behind && peer.confirmed_at == never));
  const bool sickened =
      mentions(error.message, "kept failing") && keeps_losing_links(peer, world_.now());
  const TimePoint decided = std::min(world_.now(), peer.epoch ? peer.epoch->ended_at : never);
  if (!wished && !orphaned && !split && !troubled(peer, decided) && !outvoted && !sickened &&
      !(gave_up ? may_give_up(peer) : may_be_evicted(peer))) {
    fail("eviction", "{} is healthy, and is out: {}", peer.process->name, error.message);
  }
  on_death(peer, true);
}

bool Judge::may_be_evicted(const Dossier& peer) const {
  if (peer.epoch == nullptr) return false;
  if (peer.idle_before && peer.epoch->timed_out >= peer.idle_before) return true;
  // Whatever is wrong with the links of others, it costs no member its place.
  return has_bad_links(peer) || (is_newcomer(peer) && peer.epoch->accused.contains(peer.id));
}

bool Judge::may_give_up(const Dossier& peer) const {
  // A dead connection and a successor's grace fill the aftermath, and the reconnection adds to it.
  return master_troubled_until_ >= world_.now() - aftermath - peer_timeout / 4 ||
         quorum_in_doubt(*peer.epoch, peer.confirmed_at != never,
                         std::min(peer.reported_at, world_.now()));
}

/// A master that has lost everyone forgets the group, and is then no better off than a successor.
bool Judge::may_be_contested(const EpochRecord& record) const {
  const std::vector<Member>& members = record.epoch->members;
  return record.contested ||
         std::none_of(members.begin(), members.end(), [&](const Member& member) {
           const Dossier& peer = dossier(member.id);
           return (!member.newcomer || record.committed) && !peer.gone &&
                  !troubled(peer, record.issued_at);
         });
}

/// Whether so many have been lost or troubled since then that a master may be unable to decide.
bool Judge::quorum_in_doubt(const EpochRecord& record, bool confirmed, TimePoint since) const {
  std::vector<Electorate> electorates;
  if (!confirmed) electorates = record.epoch->electorates;
  electorates.emplace_back();
  for (const Member& member : record.epoch->members) {
    if (!member.newcomer || record.committed) electorates.back().peers.push_back(member.id);
  }
  const bool steady = steady_lines_ && !may_be_contested(record);
  for (const Electorate& electorate : electorates) {
    std::size_t sound = 0;
    std::size_t unsound = 0;
    for (const PeerId id : electorate.peers) {
      const Dossier& peer = dossier(id);
      // One that missed this verdict may have taken a seat elsewhere, or a rival verdict.
      const bool seated = record.epoch->rank_of(id) >= 0 &&
                          (peer.epoch == nullptr || are_in_line(*peer.epoch, record));
      const bool laggard = record.timed_out && peer.idle_before;
      // A laggard's report can reach the master before its death does.
      const bool is_still_accused = laggard && record.timed_out >= peer.idle_before;
      if (steady && seated && peer.gone && !peer.gone_in_silence && !is_still_accused) continue;
      ++(!seated || peer.gone || peer.leaving || has_bad_links(peer) || laggard ||
                 troubled(peer, since)
             ? unsound
             : sound);
    }
    if (unsound > 0 && (steady ? sound < unsound : sound <= unsound)) return true;
  }
  return false;
}

// How long things take.

void Judge::patrol() {
  for (const Dossier& peer : peers_) {
    if (peer.gone) continue;
    for (const auto& call : peer.unfinished) check_deadline(peer, *call);
    if (peer.epoch != nullptr && !peer.unfinished.empty()) check_progress(peer);
    if (peer.leaving && peer.unfinished.empty() && !troubled(peer, world_.now()) &&
        world_.now() > std::max(peer.last_progress, disturbed_until_) + peer_timeout + 1s) {
      fail("deadline", "{} cannot leave", peer.process->name);
    }
  }
}

/// A call that all have made must end soon after the last fault, whatever its own timeout.
void Judge::check_progress(const Dossier& peer) const {
  const std::uint64_t number = peer.unfinished.front()->position;
  const TimePoint since = std::max(
      {peer.last_progress, disturbed_until_, peer.epoch->history->positions.at(number).last_made});
  TimePoint due = since + 1s + 40 * world_.latency;
  if (peer.epoch->link_broken) due += link_trial;
  if (world_.now() <= due || troubled(peer, since)) return;
  // A master that has only just regained its quorum gives the missing members more time. It may
  // have lacked one under the older electorates, for as long as a fault held up the confirmation.
  bool confirmed = peer.confirmed_at < peer.reported_at;
  const bool in_grace = confirmed && world_.now() < peer.confirmed_at + 2 * peer_timeout + 1s;
  for (const Member& member : peer.epoch->epoch->members) {
    const Dossier& other = dossier(member.id);
    if (in_grace && troubled(other, peer.confirmed_at)) confirmed = false;
    // One that is behind is computing, or waits for an earlier call that is judged by itself.
    if (!other.gone && other.made <= number &&
        (other.unfinished.empty() || !troubled(other, since)))
      return;
    if (has_bad_links(other)) due += link_trials * link_trial;
  }
  if (world_.now() > due && !quorum_in_doubt(*peer.epoch, confirmed, since)) {
    fail("progress", "call #{} is stuck on {}", number, peer.process->name);
  }
}

}  // namespace ferrule::simulator
