#include "tests/simulator/links.h"

#include <algorithm>
#include <utility>

namespace ferrule::simulator {

Links::Links(World& world, Fabric& fabric, Process& process, Callbacks callbacks)
    : world_(world),
      fabric_(fabric),
      process_(process),
      callbacks_(std::move(callbacks)),
      id_(fabric.peers.size()) {
  fabric_.peers.push_back(this);
}

void Links::begin_epoch(const EpochPtr& epoch, int rank) {
  epoch_ = epoch;
  rank_ = rank;
  // Later packets must stay behind these, so they wait too.
  world_.after({}, &process_, [this] {
    for (const Packet& packet : std::exchange(early_, {})) receive(packet);
  });
  for (const Bypass& bypass : epoch->bypasses) {
    if (bypass.dialler == epoch->members[rank].id) open(epoch->rank_of(bypass.listener));
  }
}

void Links::end_epoch() {
  for (auto& [rank, link] : links_) {
    if (link.connected && !link.failed) transmit(rank, link, {Packet::Kind::reset});
  }
  links_.clear();
}

void Links::close() {
  if (process_.state != Process::State::vanished) end_epoch();
  closed_ = true;
}

Links::Link& Links::open(int rank) {
  const auto [entry, is_new] = links_.try_emplace(rank);
  Link& link = entry->second;
  if (!is_new) return link;
  const Way way = epoch_->way_between(rank_, rank);
  if (way.dialler == rank_ ? is_meeting(way) : knocks_by_master(rank)) {
    callbacks_.send_knock(
        {epoch_->id, static_cast<std::uint32_t>(rank), 0, way.dialler == rank_ ? 1U : 0U});
  } else {
    link.connected = way.dialler == rank_;
    transmit(rank, link, {link.connected ? Packet::Kind::hello : Packet::Kind::knock});
  }
  return link;
}

bool Links::is_meeting(const Way& way) const {
  return way.relay == Way::through_master ||
         (way.is_relayed() && !epoch_->can_dial(way.relay, way.listener));
}

bool Links::knocks_by_master(int rank) const {
  return epoch_->way_between(rank_, rank).dialler == rank && !epoch_->can_dial(rank_, rank);
}

/// At a meeting, the hello of the end that comes second stands for the relay's answer.
void Links::on_knock(const Knock& knock) {
  if (closed_ || !epoch_ || knock.epoch != epoch_->id) return;
  const auto rank = static_cast<int>(knock.rank);
  if (knock.ticket == 0) return void(open(rank));
  Link& link = links_[rank];
  if (link.failed) return;
  transmit(rank, link, {Packet::Kind::hello});
  connect(rank, link);
}

void Links::connect(int rank, Link& link) {
  link.connected = true;
  for (const Packet& queued : std::exchange(link.queued, {})) transmit(rank, link, queued);
}

void Links::send(int rank, const FrameHeader& header, std::uint64_t payload) {
  Link& link = open(rank);
  if (link.failed) return;
  const Packet packet{.kind = Packet::Kind::frame, .header = header, .payload = payload};
  link.connected ? transmit(rank, link, packet) : link.queued.push_back(packet);
}

Links::Fate Links::fate_of(const Traffic& traffic) {
  const PeerId one = traffic.dialler;
  const PeerId other = traffic.listener;
  const std::size_t from = fabric_.peers[one]->process_.host;
  const std::size_t to = fabric_.peers[other]->process_.host;
  if (!world_.places.empty() && !world_.places[from].can_dial(world_.places[to])) {
    return Fate::stalls;
  }
  for (const Fabric::Break& cut : fabric_.breaks) {
    const auto joins = [&](PeerId a, PeerId b) {
      return cut.one == a && (cut.other == 0 || cut.other == b);
    };
    // A break for one epoch is that of one connection, and a check opens another.
    if ((cut.epoch == 0 || (!traffic.is_check && cut.epoch == epoch_->id)) &&
        (joins(one, other) || joins(other, one))) {
      return cut.resets ? Fate::resets : Fate::stalls;
    }
  }
  if (!fabric_.sickness) return Fate::passes;
  const auto& [kind, hosts, spares_own, resets] = *fabric_.sickness;
  const bool dialler = hosts[from];
  const bool listener = hosts[to];
  if (!(dialler || listener) || (dialler && listener && spares_own)) return Fate::passes;
  const Fate harm = resets ? Fate::resets : Fate::stalls;
  switch (kind) {
    case Counter::sick_black_hole:
      return traffic.full_size ? Fate::stalls : Fate::passes;
    case Counter::sick_silent:
      return Fate::stalls;
    case Counter::sick_resetting:
      return Fate::resets;
    case Counter::sick_undialable:
      return listener ? harm : Fate::passes;
    case Counter::sick_cannot_dial:
      return dialler ? harm : Fate::passes;
    case Counter::sick_flaky:
      return world_.random.percent(traffic.is_check ? 50 : 20) ? harm : Fate::passes;
    default:
      return traffic.full_size && !traffic.is_check ? harm : Fate::passes;
  }
}

Links::Fate Links::fate_along(const Way& way, bool full_size, bool is_check) {
  const auto hop = [&](int from, int to) {
    return fate_of({links_of(from).id_, links_of(to).id_, full_size, is_check});
  };
  if (!way.is_relayed()) return hop(way.dialler, way.listener);
  if (way.relay == Way::through_master) {
    const Process::State state = fabric_.relaying_master->state;
    return state == Process::State::running  ? Fate::passes
           : state == Process::State::killed ? Fate::resets
                                             : Fate::stalls;
  }
  const Links& middle = links_of(way.relay);
  if (middle.closed_) {
    return middle.process_.state == Process::State::vanished ? Fate::stalls : Fate::resets;
  }
  const Fate first = hop(way.dialler, way.relay);
  if (first != Fate::passes) return first;
  return is_meeting(way) ? hop(way.listener, way.relay) : hop(way.relay, way.listener);
}

Links::Fate Links::fate_of(int rank, const Packet& packet) {
  Way way = epoch_->way_between(rank_, rank);
  if (packet.kind == Packet::Kind::knock) std::swap(way.dialler, way.listener);
  return fate_along(way, packet.header.length > 0, false);
}

TimePoint Links::free_at(const Links& other) const {
  return std::max({world_.blocked_until(process_, other.process_, true),
                   world_.blocked_until(other.process_, process_, true),
                   other.process_.frozen_until});
}

std::pair<TrialResult, Duration> Links::try_dial(const TrialDial& trial) {
  const Links& other = *fabric_.peers[trial.target.id];
  const Duration patience = peer_timeout / 2;
  const Fate fate = other.closed_ ? Fate::resets : fate_of({id_, other.id_, false, true});
  const Duration took = fate == Fate::stalls ? patience
                                             : std::max(free_at(other) - world_.now(), Duration{}) +
                                                   4 * world_.latency;
  if (fate != Fate::passes || took >= patience) return {{trial.id}, std::min(took, patience)};
  const bool is_far = world_.places[process_.host].site != world_.places[other.process_.host].site;
  return {{trial.id, is_far ? 50'000U : 100U, trial.measures_rate ? 25'000'000U : 0U}, took};
}

std::pair<Findings, Duration> Links::check(const Inquiry& inquiry) {
  const Duration patience = std::chrono::milliseconds(inquiry.patience_ms);
  const TimePoint now = world_.now();
  Findings findings{inquiry.epoch, {}};
  Duration longest{};
  for (const std::uint32_t rank : inquiry.ranks) {
    if (std::cmp_equal(rank, rank_)) continue;
    const Links& other = links_of(static_cast<int>(rank));
    const Way way{rank_, static_cast<int>(rank),
                  epoch_->planned_way(rank_, static_cast<int>(rank)).relay};
    if (!way.is_relayed() && !epoch_->can_dial(way.dialler, way.listener)) continue;
    const Fate fate = other.closed_ ? Fate::resets : fate_along(way, true, true);
    const Duration took =
        fate == Fate::stalls ? patience : free_at(other) - now + 4 * world_.latency;
    if (fate == Fate::passes && took < patience) findings.passed.push_back(rank);
    longest = std::max(longest, std::min(took, patience));
  }
  return {findings, longest};
}

void Links::transmit(int rank, Link& link, Packet packet) {
  Links& target = links_of(rank);
  packet.rank = rank_;
  packet.epoch = epoch_->id;
  const Fate fate = link.stalled ? Fate::stalls : fate_of(rank, packet);
  link.stalled = fate != Fate::passes && packet.kind != Packet::Kind::knock;
  const TimePoint arrival = world_.arrival(process_, target.process_, link.pipe);
  if (fate == Fate::passes && !target.closed_) {
    return world_.at(arrival, &target.process_, [&target, packet] { target.receive(packet); });
  }
  const bool refused = fate != Fate::passes ? fate == Fate::resets
                                            : target.process_.state != Process::State::vanished;
  // A knock that fails is no error.
  if (refused && (packet.kind == Packet::Kind::hello || packet.kind == Packet::Kind::frame)) {
    const Packet reset{Packet::Kind::reset, rank, epoch_->id};
    world_.at(arrival + world_.latency, &process_, [this, reset] { receive(reset); });
  }
}

void Links::receive(const Packet& packet) {
  if (closed_ || (epoch_ && packet.epoch == epoch_->parent)) return;
  if (!epoch_ || packet.epoch != epoch_->id) return early_.push_back(packet);
  const auto is_current = [&](const Packet& other) { return other.epoch == epoch_->id; };
  if (std::any_of(early_.begin(), early_.end(), is_current)) return early_.push_back(packet);

  const int rank = packet.rank;
  if (packet.kind == Packet::Kind::knock) return void(open(rank));
  Link& link = links_[rank];
  if (link.failed) return;
  if (packet.kind == Packet::Kind::reset) return fail(rank, link, "the connection was reset");
  if (packet.kind == Packet::Kind::hello) return connect(rank, link);
  link.heard = link.proven = true;
  if (packet.header.kind == FrameKind::ping) {
    send(rank, {.kind = FrameKind::pong});
  } else if (packet.header.kind != FrameKind::pong) {
    callbacks_.on_frame(rank, packet.header, packet.payload);
  }
}

void Links::fail(int rank, Link& link, const char* cause) {
  link.failed = true;
  if (link.connected) transmit(rank, link, {Packet::Kind::reset});
  callbacks_.on_failed(rank, cause);
}

void Links::check_alive() {
  for (auto& [rank, link] : links_) {
    if (link.failed) continue;
    link.silent_checks = std::exchange(link.heard, false) ? 0 : link.silent_checks + 1;
    if (link.silent_checks > checks_per_timeout) {
      fail(rank, link, "nothing arrived");
    } else {
      if (!link.connected && knocks_by_master(rank)) {
        callbacks_.send_knock({epoch_->id, static_cast<std::uint32_t>(rank)});
      }
      send(rank, {.kind = FrameKind::ping});
    }
  }
}

bool Links::has_unproven_link() const {
  return std::any_of(links_.begin(), links_.end(), [](const auto& entry) {
    return !entry.second.failed && !entry.second.proven;
  });
}

bool Links::break_one(bool resets) {
  if (!epoch_ || epoch_->members.size() < 2) return false;
  // One that is yet to be opened can break too.
  const int size = static_cast<int>(epoch_->members.size());
  int rank = (rank_ + 1 + static_cast<int>(world_.random.below(size - 1))) % size;
  if (const auto open = links_.lower_bound(rank); open != links_.end()) rank = open->first;
  fabric_.breaks.push_back(
      {epoch_->members[rank_].id, epoch_->members[rank].id, epoch_->id, resets});
  if (resets && links_.contains(rank)) {
    const Packet reset{Packet::Kind::reset, rank, epoch_->id};
    world_.after({}, &process_, [this, reset] { receive(reset); });
  }
  return true;
}

}  // namespace ferrule::simulator
