#include "master/core/group.h"

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "master/core/diagnosis.h"
#include "master/core/repair.h"
#include "master/core/settlement.h"
#include "master/topology/chart.h"

namespace ferrule {
namespace {

using Cause = EpochReport::Cause;

/// A member whose connection ended is dead, unless it is back within this time. Usually its links
/// end too, and the others report that sooner.
constexpr std::chrono::seconds reconnect_grace{1};

}  // namespace

Group::Group(GroupIo& io, EpochPtr epoch, bool inherited, const MasterOptions& options,
             TimePoint now)
    : io_(io),
      allow_minority_(options.allow_minority),
      master_relays_(options.relay),
      survey_(epoch->measured_ring),
      atlas_(options.relay, io.reserve_trial_ids(), epoch.get()),
      contested_(inherited),
      unsettled_at_(now) {
  std::vector<Seat> seats;
  for (const Member& member : epoch->members) seats.push_back(empty_seat(member, now));
  begin(std::move(epoch), std::move(seats), now);
  if (inherited) grant_grace(now);
}

Group::Seat Group::empty_seat(const Member& member, TimePoint now) {
  return {.heard = now,
          .answered = now,
          .reached = now,
          .overdue_at = now + member.timeout(),
          .last_call = "none"};
}

void Group::begin(EpochPtr epoch, std::vector<Seat> seats, TimePoint now) {
  epoch_ = std::move(epoch);
  seats_ = std::move(seats);
  ranks_.clear();
  for (const Member& member : epoch_->members) ranks_.emplace(member.id, ranks_.size());
  acknowledgements_ = 0;
  confirmed_ = frozen_ = false;
  blame_.begin_epoch(now);
  atlas_.begin_epoch(*epoch_);
  log_debug("group {}: epoch {} has {} peers from call #{}: {}", epoch_->group, epoch_->number,
            seats_.size(), epoch_->first_call, epoch_->change);
  for (Seat& seat : seats_) {
    seat.acknowledged = false;
    seat.report.reset();
    seat.links.clear();
    if (seat.connection != 0) io_.send(seat.connection, Verdict{epoch_});
  }
}

bool Group::expects(const Attach& attach) const {
  const auto rank = ranks_.find(attach.self.id);
  if (rank == ranks_.end()) return false;
  if (!attach.epoch) return epoch_->parent == 0 || epoch_->members[rank->second].newcomer;
  return attach.epoch->id == epoch_->id || attach.epoch->id == epoch_->parent;
}

void Group::attach(ConnectionId connection, const Attach& attach, TimePoint now) {
  const int rank = ranks_.at(attach.self.id);
  Seat& seat = seats_[rank];
  hear(rank, now);
  seat.answered = seat.reached = now;
  // On its first visit here a member has either been nowhere, or made us inherit the group.
  if (seat.attempt != 0 && attach.attempt != seat.attempt + 1) contested_ = true;
  unsettled_at_ = now;
  seat.attempt = attach.attempt;
  seat.connection = connection;
  seat.dead = false;
  seat.new_address =
      attach.self.address == epoch_->members[rank].address ? "" : attach.self.address;
  atlas_.set_line(attach.self.id, connection);
  if (attach.epoch && attach.epoch->id == epoch_->id) {
    confirmed_ = confirmed_ || attach.confirmed;
  } else {
    io_.send(connection, Verdict{epoch_});
  }
  io_.send(connection, published_);
  if (frozen_) io_.send(connection, Freeze{epoch_->id});
  if (!seat.new_address.empty()) freeze(now);
}

void Group::on_heartbeat(PeerId peer, const Heartbeat& heartbeat, TimePoint now) {
  const int rank = ranks_.at(peer);
  Seat& seat = seats_[rank];
  seat.reached = std::exchange(seat.answered, now);
  // Heartbeats must not put off a verdict that waits for this member's report.
  if (!frozen_ || seat.report) hear(rank, now);
  seat.last_call = heartbeat.last_call;
  seat.in_call_percent = heartbeat.in_call_percent;
  seat.step = heartbeat.step;
  seat.download = heartbeat.download;
  if (heartbeat.links_epoch == epoch_->id && !heartbeat.links.empty()) seat.links = heartbeat.links;
  if (heartbeat.acknowledged == epoch_->id) acknowledge(seat);
  io_.send(seat.connection, published_);
}

void Group::on_report(PeerId peer, EpochReport report, TimePoint now) {
  const int rank = ranks_.at(peer);
  hear(rank, now);
  if (report.epoch != epoch_->id) return;
  if (report.cause == Cause::link_failed &&
      (report.subject >= seats_.size() || std::cmp_equal(report.subject, rank))) {
    return;
  }
  seats_[rank].last_call = report.last_call;
  seats_[rank].report = std::move(report);
  freeze(now);
}

void Group::on_findings(PeerId peer, Findings findings) {
  if (findings.epoch == epoch_->id) blame_.on_findings(ranks_.at(peer), std::move(findings));
}

void Group::on_knock(PeerId peer, Knock knock) {
  if (knock.epoch != epoch_->id || knock.rank >= seats_.size()) return;
  const Seat& receiver = seats_[std::exchange(knock.rank, ranks_.at(peer))];
  if (receiver.connection != 0) io_.send(receiver.connection, knock);
}

void Group::on_disconnect(PeerId peer, bool detached, TimePoint now) {
  const int rank = ranks_.at(peer);
  // After a silence, the end may be the reset that answers for a Detach that never arrived.
  seats_[rank].dead = !detached && heard_lately(rank, now);
  seats_[rank].connection = 0;
  atlas_.set_line(peer, 0);
  if (seats_[rank].dead) {
    seats_[rank].overdue_at = std::min(seats_[rank].overdue_at, now + reconnect_grace);
  }
}

void Group::hear(int rank, TimePoint now) {
  // If we had lost most of them, the fault was probably ours, so the rest get a new deadline.
  if (!in_touch(rank, now) && !lively_quorum(now)) grant_grace(now);
  seats_[rank].heard = now;
  seats_[rank].overdue_at = now + epoch_->members[rank].timeout();
}

/// A member may spend a whole timeout on a connection that leads nowhere before it tries ours.
void Group::grant_grace(TimePoint now) {
  for (std::size_t rank = 0; rank < seats_.size(); ++rank) {
    seats_[rank].overdue_at = now + 2 * epoch_->members[rank].timeout();
  }
}

void Group::acknowledge(Seat& seat) {
  if (!std::exchange(seat.acknowledged, true) && ++acknowledgements_ == seats_.size()) {
    confirmed_ = true;
  }
}

bool Group::heard_lately(int rank, TimePoint now) const {
  return now - seats_[rank].heard < epoch_->members[rank].timeout() / 2;
}

/// A report or a delayed heartbeat can still come from a member that has long ceased to hear us.
bool Group::in_touch(int rank, TimePoint now) const {
  const Duration timeout = epoch_->members[rank].timeout();
  return heard_lately(rank, now) && now - seats_[rank].reached < 3 * timeout / 4;
}

bool Group::lively(int rank, TimePoint now) const {
  return seats_[rank].connection != 0 && in_touch(rank, now);
}

bool Group::only_newcomers_remain() const {
  for (std::size_t rank = 0; rank < seats_.size(); ++rank) {
    if (!epoch_->members[rank].newcomer && !seats_[rank].gone()) return false;
  }
  return true;
}

/// Without those who left or died: they will follow no other master.
std::vector<Electorate> Group::electorates() const {
  std::vector<Electorate> result;
  if (!confirmed_) result = epoch_->electorates;
  // Once one member has acknowledged, another master may have heard that all did, and count the
  // newcomers too.
  if (confirmed_ || acknowledgements_ > 0 || only_newcomers_remain()) {
    Electorate everyone;
    for (const Member& member : epoch_->members) everyone.peers.push_back(member.id);
    if (result.empty() || result.back() != everyone) result.push_back(std::move(everyone));
  }
  for (Electorate& electorate : result) {
    std::erase_if(electorate.peers,
                  [&](PeerId peer) { return has_seat(peer) && seats_[ranks_.at(peer)].gone(); });
  }
  return result;
}

template <class Predicate>
bool Group::has_quorum(Predicate is_present) const {
  if (allow_minority_) return true;
  for (const Electorate& electorate : electorates()) {
    const auto& peers = electorate.peers;
    const std::size_t present = std::count_if(peers.begin(), peers.end(), [&](PeerId peer) {
      return has_seat(peer) && is_present(ranks_.at(peer));
    });
    if (!peers.empty() && 2 * present < peers.size() + (contested_ ? 1 : 0)) return false;
  }
  return true;
}

bool Group::lively_quorum(TimePoint now) const {
  return has_quorum([&](int rank) { return lively(rank, now); });
}

void Group::freeze(TimePoint now) {
  if (std::exchange(frozen_, true)) return;
  frozen_at_ = now;
  for (const Seat& seat : seats_) {
    if (seat.connection != 0 && !seat.report) io_.send(seat.connection, Freeze{epoch_->id});
  }
}

TimePoint Group::advance(TimePoint now) {
  TimePoint next = never;
  bool overdue = false;
  bool all_answered = true;
  bool all_stayed = true;
  for (std::size_t rank = 0; rank < seats_.size(); ++rank) {
    const Seat& seat = seats_[rank];
    all_stayed = all_stayed && seat.connection != 0 &&
                 seat.heard > unsettled_at_ + epoch_->members[rank].timeout();
    if (seat.overdue_at <= now) {
      overdue = true;
    } else {
      next = std::min(next, seat.overdue_at);
      all_answered = all_answered && (seat.report || seat.dead);
    }
  }
  // Any other master has now lost them all, and is contested by whoever goes back to it.
  if (all_stayed) contested_ = false;

  if (overdue && !frozen_ && lively_quorum(now)) {
    freeze(now);
  } else if (frozen_ && all_answered) {
    const EpochId before = epoch_->id;
    next = std::min(next, decide(now));
    if (epoch_->id != before) return advance(now);
  }
  return next;
}

/// Returns when to come again, if the verdict has to wait.
TimePoint Group::decide(TimePoint now) {
  Departures departures;
  std::vector<Reporter> reporters;
  bool admit = false;
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    const Seat& seat = seats_[rank];
    if (seat.leaving()) {
      departures[rank] = "left";
    } else if (seat.dead) {
      departures[rank] = "was lost: its connection to the master ended";
    } else if (seat.overdue_at <= now) {
      departures[rank] = fmt::format("was lost: it was silent for {:g} s",
                                     to_seconds(epoch_->members[rank].timeout()));
    }
    if (seat.leaving() || !departures.contains(rank)) {
      reporters.push_back({rank, &*seat.report});
      admit = admit || seat.report->cause == Cause::admit;
    }
  }
  // Reports alone are not enough: if their authors have since fallen silent too, the fault is ours.
  if (departures.size() == seats_.size() || !lively_quorum(now)) return never;

  Settlement settlement = settle(*epoch_, reporters);
  // A member that has gone or moved explains the links that failed.
  const bool examines_links =
      departures.empty() && std::all_of(seats_.begin(), seats_.end(),
                                        [](const Seat& seat) { return seat.new_address.empty(); });
  if (examines_links && !blame_.has_heard()) {
    if (const auto inquiry =
            blame_.hear(*epoch_, reporters, settlement.first_call, frozen_at_, now)) {
      for (const std::uint32_t rank : inquiry->ranks) {
        if (seats_[rank].connection != 0) io_.send(seats_[rank].connection, *inquiry);
      }
    }
  }
  if (examines_links && now < blame_.ready_at()) return blame_.ready_at();

  Epoch next{.group = epoch_->group,
             .derived = epoch_->derived,
             .lineage = epoch_->lineage,
             .id = io_.draw_id(),
             .parent = epoch_->id,
             .number = epoch_->number + 1,
             .roster = epoch_->roster,
             .change = epoch_->change,
             .first_call = settlement.first_call,
             .results = std::move(settlement.results),
             .failed_calls = std::move(settlement.failed_calls),
             .electorates = electorates(),
             .measured_ring = survey_.ring(),
             .bypasses = epoch_->bypasses,
             .min_peers = epoch_->min_peers,
             .zones = epoch_->zones,
             .within_sites = epoch_->within_sites,
             .between_sites = epoch_->between_sites,
             .master_relays = master_relays_};
  const auto evict = [&](const Departures& more) {
    return evict_if_quorum_remains(departures, more);
  };
  if (examines_links) blame_.rule(*epoch_, evict, next, now);
  Departures laggards;
  for (const auto& [rank, call] : settlement.laggards) {
    laggards[rank] = fmt::format("was evicted: it never made call #{}; its last call was {}", call,
                                 seats_[rank].report->last_call);
  }
  evict(laggards);
  std::erase_if(reporters, [&](const Reporter& one) { return departures.contains(one.rank); });
  next.repairs = plan_repairs(*epoch_, reporters, next.first_call);
  replace_epoch(std::move(next), departures, admit, now);
  return never;
}

bool Group::evict_if_quorum_remains(Departures& departures, const Departures& more) const {
  Departures all = departures;
  all.insert(more.begin(), more.end());
  if (all.size() == seats_.size() || !has_quorum([&](int rank) { return !all.contains(rank); })) {
    return false;
  }
  departures = std::move(all);
  return true;
}

void Group::replace_epoch(Epoch next, const Departures& departures, bool admit, TimePoint now) {
  std::vector<Seat> seats;
  Electorate survivors;
  bool has_moves = false;
  // A newcomer stays one, without a vote, until it has taken part in a call or outlived the voters.
  const bool initiated = next.first_call > epoch_->first_call || only_newcomers_remain();
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    if (const auto departure = departures.find(rank); departure != departures.end()) {
      io_.dismiss(*epoch_, rank, seats_[rank].connection, departure->second);
      std::erase_if(next.bypasses, [gone = epoch_->members[rank].id](const Bypass& bypass) {
        return bypass.dialler == gone || bypass.listener == gone || bypass.relay == gone;
      });
      continue;
    }
    Member& member = next.members.emplace_back(epoch_->members[rank]);
    member.newcomer = member.newcomer && !initiated;
    if (!seats_[rank].new_address.empty()) {
      member.address = std::exchange(seats_[rank].new_address, {});
      atlas_.on_moved(member);
      has_moves = true;
    }
    if (!member.newcomer) survivors.peers.push_back(member.id);
    seats.push_back(std::move(seats_[rank]));
  }
  if (next.electorates.empty() || next.electorates.back() != survivors) {
    next.electorates.push_back(std::move(survivors));
  }
  std::erase(next.electorates, Electorate{});

  std::vector<Member> newcomers = admit ? io_.newcomers(next.group) : std::vector<Member>{};
  std::erase_if(newcomers, [&](const Member& one) { return !atlas_.ready().contains(one.id); });
  for (const Member& member : newcomers) {
    next.members.push_back(member);
    seats.push_back(empty_seat(member, now));
  }
  if (!departures.empty()) {
    const auto& [rank, reason] = *departures.begin();
    next.change = fmt::format("{} {}", epoch_->describe(rank), reason);
    if (departures.size() > 1) next.change += fmt::format(" ({} peers in all)", departures.size());
  } else if (!newcomers.empty()) {
    next.change = fmt::format("{} joined", newcomers.size());
  }
  // The same members keep their schedules, so that a call that runs again gives the same bits.
  if (!departures.empty() || !newcomers.empty()) {
    ++next.roster;
    atlas_.chart(next);
  } else if (has_moves) {
    atlas_.write_zones(next);
  }
  begin(std::make_shared<const Epoch>(std::move(next)), std::move(seats), now);
}

bool Group::deserted(TimePoint now) const {
  return std::all_of(seats_.begin(), seats_.end(),
                     [&](const Seat& seat) { return seat.gone() || seat.overdue_at <= now; });
}

bool Group::finished() const {
  return std::all_of(seats_.begin(), seats_.end(), std::mem_fn(&Seat::gone));
}

std::vector<ConnectionId> Group::dissolve() {
  std::vector<ConnectionId> connections;
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    const Seat& seat = seats_[rank];
    if (seat.leaving()) {
      io_.dismiss(*epoch_, rank, seat.connection, "left");
    } else if (seat.connection != 0) {
      connections.push_back(seat.connection);
    }
  }
  return connections;
}

void Group::publish(const HeartbeatReply& reply) {
  if (std::exchange(published_, reply) == reply) return;
  for (const Seat& seat : seats_) {
    if (seat.connection != 0) io_.send(seat.connection, reply);
  }
}

void Group::describe(Status& status, TimePoint now) const {
  const std::size_t first_row = status.peers.size();
  const std::size_t first_link = status.links.size();
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    const Member& member = epoch_->members[rank];
    const Seat& seat = seats_[rank];
    const char* state = seat.download ? "downloading" : "member";
    if (frozen_) state = "recovering";
    if (!lively(rank, now)) state = "silent";
    status.peers.push_back({epoch_->group, epoch_->number, rank, member.name, member.site, state,
                            seat.last_call, -1, seat.in_call_percent});
    StatusRow& row = status.peers.back();
    row.contact = {member.id, {}, member.address, member.beside_master};
    row.step = seat.step;
    row.download = seat.download;
    row.launch_id = member.launch_id;
    row.lineage = epoch_->lineage;
    for (const LinkLoad& load : seat.links) {
      if (load.to < seats_.size())
        status.links.push_back({epoch_->group, static_cast<std::uint32_t>(rank), load});
    }
  }
  const auto rows = std::span(status.peers).subspan(first_row);
  std::int64_t position = 0;
  for (const int rank : epoch_->ring()) rows[rank].ring_position = position++;
  status.topologies.push_back(describe_topology(*epoch_, rows));
  diagnose(rows, std::span(status.links).subspan(first_link));
}

}  // namespace ferrule
