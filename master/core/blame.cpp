#include "master/core/blame.h"

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "master/topology/chart.h"

namespace ferrule {
namespace {

/// In units of `peer_timeout`. A link that has lasted this long has nothing to do with the last
/// failure, since a stall shows in well under half of it. Calls also outlast an outage this long.
constexpr int memory_timeouts = 4;
/// Fruitless epochs that it takes to give up on a link that fails its check too.
constexpr int confirmed_failures = 3;
/// And on one that passes. Each check carries 16 times as much as the one before.
constexpr int unexplained_failures = 6;
constexpr std::size_t max_examined_links = 2;
/// Doubles with each further fruitless epoch, so that a link that fails at once makes no busy loop.
constexpr Duration first_pause = std::chrono::milliseconds(50);

void remove_bypass(Epoch& epoch, PeerId one, PeerId other) {
  std::erase_if(epoch.bypasses, [&](const Bypass& old) { return old.joins(one, other); });
}

void add_bypass(Epoch& epoch, const Bypass& bypass) {
  remove_bypass(epoch, bypass.dialler, bypass.listener);
  if (epoch.bypasses.size() >= max_peers) epoch.bypasses.erase(epoch.bypasses.begin());
  epoch.bypasses.push_back(bypass);
}

}  // namespace

std::optional<Inquiry> Blame::hear(const Epoch& epoch, std::span<const Reporter> reporters,
                                   std::uint64_t first_call, TimePoint frozen_at, TimePoint now) {
  Hearing& hearing = hearing_.emplace(Hearing{.timeout = max_peer_timeout,
                                              .uninitiated = first_call == epoch.first_call,
                                              .founding = first_call == 0});
  bool calls_succeeded = true;
  bool messages_arrived = true;
  for (const auto& [rank, report] : reporters) {
    hearing.timeout = std::min<Duration>(hearing.timeout, epoch.members[rank].timeout());
    calls_succeeded = calls_succeeded && report->fruitful;
    if (report->cause != EpochReport::Cause::link_failed) continue;
    const auto accused = static_cast<int>(report->subject);
    messages_arrived = messages_arrived && report->delivered;
    hearing.links.push_back({rank, accused,
                             fmt::format("{} at {} cannot reach {} at {}: {}", epoch.describe(rank),
                                         epoch.members[rank].address, epoch.describe(accused),
                                         epoch.members[accused].address, report->detail)});
  }
  const bool repeated =
      last_ruling_ && frozen_at - *last_ruling_ < memory_timeouts * hearing.timeout;
  const bool fruitful = calls_succeeded || (messages_arrived && !hearing.links.empty());
  // A member that has gone may have been the cause of its links' failures.
  const auto has_gone = [&](PeerId peer) { return peer != 0 && epoch.rank_of(peer) < 0; };
  const bool explained = std::any_of(
      streak_.links.begin(), streak_.links.end(),
      [&](const auto& link) { return std::any_of(link.begin(), link.end(), has_gone); });
  if (fruitful || !repeated || explained) streak_ = {};
  if (!repeated) warned_.clear();
  if (hearing.links.empty()) return std::nullopt;

  hearing.stalled = !fruitful && frozen_at - epoch_began_ >= hearing.timeout;
  if (!fruitful && streak_.epochs++ == 0) streak_.since = frozen_at;
  bool untried = hearing.founding;
  for (const FailedLink& link : hearing.links) {
    if (!fruitful) {
      const Way way = epoch.way_between(link.accuser, link.accused);
      streak_.links.insert({epoch.members[way.dialler].id, epoch.members[way.listener].id,
                            way.relay < 0 ? 0 : epoch.members[way.relay].id});
    }
    untried = untried || is_newcomer(epoch, link.accuser) || is_newcomer(epoch, link.accused);
  }
  if (streak_.epochs > confirmed_failures) {
    const int doublings = std::min(streak_.epochs - confirmed_failures - 1, 20);
    hearing.paused_until =
        frozen_at + std::min(first_pause * (1 << doublings), hearing.timeout / 2);
  }
  // A call gives a verdict one timeout, and the inquiry needs three quarters of that.
  if (!(repeated || untried) || now > frozen_at + hearing.timeout / 4) return std::nullopt;
  return open_inquiry(epoch, now);
}

Inquiry Blame::open_inquiry(const Epoch& epoch, TimePoint now) {
  Hearing& hearing = *hearing_;
  std::vector<int> ranks;
  for (const FailedLink& link : hearing.links) {
    if (ranks.size() + 2 > 2 * max_examined_links) break;
    for (const int end : {link.accuser, link.accused}) {
      if (std::count(ranks.begin(), ranks.end(), end) == 0) ranks.push_back(end);
    }
  }
  const std::vector<int> others = epoch.third_parties(ranks, max_inquiry_peers - ranks.size());
  hearing.ranks.assign(ranks.begin(), ranks.end());
  hearing.ranks.insert(hearing.ranks.end(), others.begin(), others.end());
  hearing.checks_expire = now + hearing.timeout / 2;
  hearing.findings_due = now + 3 * hearing.timeout / 4;
  return {
      .epoch = epoch.id,
      .ranks = hearing.ranks,
      .bytes = least_check_bytes << 4 * std::min(streak_.inquiries++, 4),
      .patience_ms = static_cast<std::uint32_t>(hearing.timeout / std::chrono::milliseconds(2))};
}

void Blame::on_findings(int rank, Findings findings) {
  if (!hearing_ || std::count(hearing_->ranks.begin(), hearing_->ranks.end(), rank) == 0) return;
  hearing_->findings.emplace(rank, std::move(findings));
}

TimePoint Blame::ready_at() const {
  const bool complete = hearing_->findings.size() == hearing_->ranks.size();
  return std::max(hearing_->paused_until, complete ? TimePoint{} : hearing_->findings_due);
}

/// Findings that are late prove nothing against their author: the master may have been slow.
std::optional<Evidence> Blame::evidence(const Epoch& epoch) const {
  const Hearing& hearing = *hearing_;
  if (hearing.ranks.empty() || hearing.findings.size() < hearing.ranks.size()) return std::nullopt;
  std::vector<Findings> findings;
  for (const std::uint32_t rank : hearing.ranks) {
    findings.push_back(hearing.findings.at(static_cast<int>(rank)));
  }
  return Evidence(epoch, hearing.ranks, findings);
}

bool Blame::is_newcomer(const Epoch& epoch, int rank) const {
  return hearing_->uninitiated && epoch.members[rank].newcomer;
}

void Blame::rule(const Epoch& epoch, const Evict& evict, Epoch& next, TimePoint now) {
  Hearing& hearing = *hearing_;
  if (hearing.links.empty()) return;
  last_ruling_ = now;
  const std::optional<Evidence> found = evidence(epoch);
  const FailedLink* worst = &hearing.links.front();
  for (FailedLink& link : hearing.links) {
    link.confirmed = found && found->covers(link.accuser) && found->covers(link.accused) &&
                     !found->passed(epoch.way_between(link.accuser, link.accused));
    if (link.confirmed && !worst->confirmed) worst = &link;
  }

  const auto evicts = [&](const Departures& departures) {
    return !departures.empty() && evict(departures);
  };
  const auto has_lasted = [&](int timeouts) {
    return hearing.founding || now - streak_.since >= timeouts * hearing.timeout;
  };
  // A burst of resets gets as long to pass as a silence does.
  const bool persists = streak_.epochs >= unexplained_failures && has_lasted(1);
  const Departures proven = found ? culprits(epoch, *found) : Departures{};
  const bool spared = found && gives_second_chance(epoch, proven, now);
  if ((!spared && evicts(proven)) || evicts(newcomers(epoch, found)) ||
      (persists && evicts(common_end(epoch, found)))) {
    streak_ = {};
    return;
  }
  if (spared) return;
  if (found && (lay_bypasses(epoch, *found, next) || turn_to_master(epoch, next))) return;
  if (streak_.epochs >= (worst->confirmed ? confirmed_failures : unexplained_failures) &&
      has_lasted(memory_timeouts)) {
    const Way way = epoch.way_between(worst->accuser, worst->accused);
    const bool has_way = way.is_relayed() || epoch.can_dial(way.dialler, way.listener);
    next.impasse = {epoch.members[worst->accuser].id, epoch.members[worst->accused].id,
                    fmt::format("{}; {}", worst->story,
                                has_way ? "no member could be blamed for that"
                                        : advice_for(epoch.members[way.listener]))};
    streak_ = {};
  }
}

/// A member that fails its checks stays for as long as the links that it needs work.
Departures Blame::culprits(const Epoch& epoch, const Evidence& evidence) const {
  Departures departures;
  for (const FailedLink& link : hearing_->links) {
    if (!link.confirmed) continue;
    const Way way = epoch.way_between(link.accuser, link.accused);
    for (const int end : {link.accuser, link.accused}) {
      for (const int rank : evidence.culprits_around(end, way)) {
        departures.emplace(rank, fmt::format("was evicted: {}; it failed the checks of its links, "
                                             "which other members passed",
                                             link.story));
      }
    }
  }
  return departures;
}

/// Checks also time out in a short outage, or on a busy host. Unless the epoch itself has stalled,
/// the link is then tried again, and the next inquiry must find the same.
bool Blame::gives_second_chance(const Epoch& epoch, const Departures& proven, TimePoint now) {
  bool is_first = false;
  if (now >= hearing_->checks_expire && !hearing_->stalled) {
    for (const auto& [rank, reason] : proven) {
      if (!is_newcomer(epoch, rank) && warned_.insert(epoch.members[rank].id).second) {
        is_first = true;
      }
    }
  }
  if (!is_first) warned_.clear();
  return is_first;
}

/// A newcomer has no place to lose yet, so a doubt goes against it.
Departures Blame::newcomers(const Epoch& epoch, const std::optional<Evidence>& evidence) const {
  Departures departures;
  for (const FailedLink& link : hearing_->links) {
    // Newcomers have the highest ranks.
    const int younger = std::max(link.accuser, link.accused);
    const bool cut_off = link.confirmed && !evidence->in_one_circle(link.accuser, link.accused);
    if (is_newcomer(epoch, younger) && (cut_off || streak_.epochs >= confirmed_failures)) {
      departures.emplace(younger, fmt::format("was evicted: {}", link.story));
    }
  }
  return departures;
}

/// For a fault that no check brings out: the member that every failed link led to, unless one other
/// host would explain them as well, or its partners fail to reach one another too.
Departures Blame::common_end(const Epoch& epoch, const std::optional<Evidence>& evidence) const {
  const FailedLink& last = hearing_->links.front();
  for (const int rank : {last.accuser, last.accused}) {
    const Member& suspect = epoch.members[rank];
    std::set<int> partners;
    std::set<std::uint64_t> places;
    std::vector<Way> ways;
    const bool is_common =
        std::all_of(streak_.links.begin(), streak_.links.end(), [&](const auto& link) {
          const auto& [dialler, listener, relay] = link;
          const int partner = epoch.rank_of(dialler == suspect.id ? listener : dialler);
          const int between = relay == 0 ? Way::direct : epoch.rank_of(relay);
          partners.insert(partner);
          ways.push_back({rank, partner, between});
          const Member& other = epoch.members[partner];
          places.insert(other.machine == suspect.machine ? other.host : other.machine);
          return dialler == suspect.id || listener == suspect.id;
        });
    const auto is_apart = [&](int partner) {
      const int first = *partners.begin();
      return evidence && evidence->covers(first) && evidence->covers(partner) &&
             !evidence->in_one_circle(first, partner);
    };
    if (std::any_of(partners.begin(), partners.end(), is_apart)) continue;
    if (is_common && partners.size() > 1 && (places.size() > 1 || places.contains(suspect.host)) &&
        !one_relay_explains(epoch, ways)) {
      return {{rank, fmt::format("was evicted: {}; its links to {} members kept failing, and no "
                                 "other link did",
                                 last.story, partners.size())}};
    }
  }
  return {};
}

/// For the links that failed. If the checks explain one of them, also for all that would fail next.
/// Returns whether one that failed has a new way.
bool Blame::lay_bypasses(const Epoch& epoch, const Evidence& evidence, Epoch& next) const {
  // A bypass needs no knock. The usual way does, unless it goes through the master.
  const auto works = [&](const Way& way) {
    return evidence.passed(way) && (way.is_bypass || !epoch.can_dial(way.listener, way.dialler) ||
                                    evidence.passed({way.listener, way.dialler}));
  };
  const bool for_all =
      std::any_of(hearing_->links.begin(), hearing_->links.end(), [&](const FailedLink& link) {
        return evidence.covers(link.accuser) && evidence.covers(link.accused) &&
               !works(epoch.way_between(link.accuser, link.accused));
      });
  bool helped = false;
  for (const std::uint32_t one : hearing_->ranks) {
    for (const std::uint32_t other : hearing_->ranks) {
      const int lower = static_cast<int>(one);
      const int higher = static_cast<int>(other);
      const bool failed =
          std::any_of(hearing_->links.begin(), hearing_->links.end(), [&](const FailedLink& link) {
            return std::minmax(link.accuser, link.accused) == std::minmax(lower, higher);
          });
      // Within a host the checks go over TCP, while the link may well work in shared memory.
      const bool is_due =
          failed || (for_all && epoch.members[lower].host != epoch.members[higher].host);
      if (lower >= higher || !is_due || works(epoch.way_between(lower, higher))) continue;
      const std::optional<Way> way = evidence.way_between(lower, higher);
      if (!way) continue;
      const Bypass bypass{epoch.members[way->dialler].id, epoch.members[way->listener].id,
                          way->relay < 0 ? 0 : epoch.members[way->relay].id};
      const bool goes_back =
          epoch.way_between(lower, higher).is_bypass && works(epoch.planned_way(lower, higher));
      goes_back ? remove_bypass(next, bypass.dialler, bypass.listener) : add_bypass(next, bypass);
      helped = helped || failed;
    }
  }
  return helped;
}

/// The last way that is left to a pair, which no check has tried. Returns whether one takes it.
bool Blame::turn_to_master(const Epoch& epoch, Epoch& next) const {
  bool helped = false;
  for (const FailedLink& link : hearing_->links) {
    const Way way = epoch.way_between(link.accuser, link.accused);
    if (!next.master_relays || !link.confirmed || way.relay == Way::through_master) continue;
    add_bypass(next, {epoch.members[way.dialler].id, epoch.members[way.listener].id, 0, true});
    helped = true;
  }
  return helped;
}

}  // namespace ferrule
