#include "collectives/runtime/follower_wires.h"

#include <algorithm>

#include "collectives/runtime/link_target.h"
#include "engine/base/random.h"
#include "engine/link/link_hello.h"
#include "engine/link/route_racer.h"

namespace ferrule::publishing {
namespace {

using namespace std::chrono_literals;

constexpr Duration tick_time = 250ms;
constexpr std::size_t quiet_ticks = 5;
constexpr std::size_t least_timeout_ticks = 2 * quiet_ticks;
// Counted from a dial to a source.
constexpr std::size_t summons_tick = 2;
constexpr std::size_t new_ticks = 4;
constexpr std::size_t relay_tick = 7;
constexpr std::size_t redial_tick = 20;

/// A short queue gives way sooner, but lets the link run dry while the reactor is busy.
constexpr int queued_bytes = usual_chunk_bytes;
constexpr int queued_bytes_of_feeds = 64 * kib;

constexpr std::size_t max_wires = 2 * max_followers + max_shards;
/// No event says when small frames have left, so it looks again.
constexpr Duration first_room_pause = 1ms;
constexpr Duration longest_room_pause = 20ms;
/// While it gives way, it still sends for one look in each such time. So its askers do not take it
/// for frozen, and a download ends in any case.
constexpr Duration trickle_interval = 500ms;
constexpr Duration look_interval = 10ms;

}  // namespace

Wires::Wires(Reactor& reactor, SecretPtr secret, PeerId self, Duration timeout, Callbacks callbacks)
    : reactor_(reactor),
      secret_(std::move(secret)),
      self_(self),
      timeout_ticks_(std::max<std::size_t>(timeout / tick_time, least_timeout_ticks)),
      callbacks_(std::move(callbacks)),
      listener_(reactor, secret_, [this](Greeting greeting) { on_greeting(std::move(greeting)); }),
      ticker_(reactor, [this] { tick(); }),
      room_timer_(reactor, [this] { callbacks_.on_change(); }),
      way_timer_(reactor, [this] { give_way(); }) {
  ticker_.fire_by(Clock::now() + tick_time);
}

void Wires::set_master(const Address& address, std::uint64_t relay_key) {
  master_ = address;
  relay_key_ = relay_key;
}

// Opening.

Route Wires::route_to(const Contact& contact) const {
  return {address_seen_from_here(contact.address, contact.beside_master, master_)};
}

void Wires::keep_sources(std::span<const Contact> sources) {
  std::map<PeerId, Source> old = std::exchange(sources_, {});
  for (const Contact& contact : sources) {
    if (auto kept = old.extract(contact.id)) {
      sources_.insert(std::move(kept)).position->second.contact = contact;
    } else if (const auto [added, is_new] = sources_.try_emplace(contact.id, Source{contact});
               is_new) {
      reach_for(added->second);
    }
  }
  for (const auto& [id, source] : old) ends_.erase(source.wire);
}

void Wires::reach_for(Source& source) {
  const PeerId other = source.contact.id;
  if (source.ticks == redial_tick) source.ticks = 0;
  if (source.ticks == 0) dial(route_to(source.contact), other, Opening::dialler_asks);
  if (source.ticks == summons_tick) callbacks_.summon({{other}});
  if (source.ticks == new_ticks) source.is_new = false;
  if (source.ticks == relay_tick && relay_key_ != 0) {
    const auto ticket = static_cast<std::uint32_t>(random_id()) | 1;
    callbacks_.summon({{other}, ticket});
    dial(meeting_at(master_.text(), relay_key_, 0, ticket), other, Opening::through_relay);
  }
  ++source.ticks;
}

void Wires::on_summons(const Summons& summons) {
  if (summons.ticket == 0) {
    return dial(route_to(summons.other), summons.other.id, Opening::dialler_serves);
  }
  listener_.answer(meeting_at(master_.text(), relay_key_, 0, summons.ticket));
}

void Wires::dial(const Route& route, PeerId other, Opening opening) {
  if (dials_.size() == max_wires) dials_.pop_front();
  const auto entry = dials_.emplace(dials_.end());
  entry->deadline = Clock::now() + hello_timeout;
  entry->dialer.emplace(reactor_, route, secret_, [=, this](Result<Connection> connection) {
    dials_.erase(entry);
    if (!connection) return;
    connection->write(bytes_of(with_check({.kind = FrameKind::follower_hello,
                                           .call = self_,
                                           .digest = other,
                                           .tag = static_cast<std::uint32_t>(opening)})));
    add(std::move(*connection), opening == Opening::dialler_serves ? 0 : other,
        opening == Opening::through_relay);
  });
}

void Wires::on_greeting(Greeting greeting) {
  const FrameHeader& hello = greeting.hello;
  if (hello.kind != FrameKind::follower_hello) return;
  const bool serves_us = hello.tag == static_cast<std::uint32_t>(Opening::dialler_serves);
  if (serves_us && !sources_.contains(hello.call)) return;
  add(std::move(greeting.connection), serves_us ? hello.call : 0, false);
}

/// A source pings at once. That shows its asker that the wire leads to it, and not to a stranger.
void Wires::add(Connection connection, PeerId source, bool is_relayed) {
  if (ends_.size() >= max_wires) return;
  const WireId id = ++last_wire_;
  auto wire = std::make_unique<Wire>(
      reactor_, std::move(connection), busy_ ? queued_bytes_of_feeds : queued_bytes,
      Wire::Callbacks{[this, id](const Frame& frame) { on_frame(id, frame); },
                      [this] { on_sent(); }, [this, id] { close(id); }});
  if (source == 0) wire->send({});
  ends_.emplace(id, End{std::move(wire), source, is_relayed});
}

// Using.

void Wires::on_frame(WireId wire, const Frame& frame) {
  const PeerId from = ends_.at(wire).source;
  if (from != 0) {
    const auto source = sources_.find(from);
    if (source == sources_.end()) return close(wire);
    if (source->second.wire == 0) {
      source->second = {source->second.contact, wire, 0, false};
      callbacks_.on_change();
    }
    if (source->second.wire != wire) return close(wire);
  }
  if (frame.kind != FrameKind::ping && !callbacks_.on_frame(wire, frame, from != 0)) close(wire);
}

/// Through the timer, or a sender that is slower than its socket would never leave this wire.
void Wires::on_sent() { room_timer_.fire_by(Clock::now()); }

void Wires::close(WireId wire) {
  const auto source = sources_.find(ends_.at(wire).source);
  if (source != sources_.end() && source->second.wire == wire) source->second.wire = 0;
  ends_.erase(wire);
  callbacks_.on_closed(wire);
}

void Wires::tick() {
  const TimePoint now = Clock::now();
  ticker_.fire_by(now + tick_time);
  dials_.remove_if([&](const Dial& dial) { return dial.deadline <= now; });
  for (auto entry = ends_.begin(); entry != ends_.end();) {
    const auto& [id, end] = *entry++;
    end.wire->tick();
    if (end.wire->silent_ticks() > timeout_ticks_) close(id);
  }
  for (auto& [id, source] : sources_) {
    if (source.wire == 0) reach_for(source);
  }
  callbacks_.on_change();
}

void Wires::give_way_to(std::shared_ptr<const std::atomic<bool>> flag) {
  busy_ = std::move(flag);
  give_way();
}

/// It stops in the middle of a chunk. The rest of one would fill a slow link's queue just when the
/// call's streams start, and what they then lose costs them far more than its own time.
void Wires::give_way() {
  const TimePoint now = Clock::now();
  way_timer_.fire_by(now + look_interval);
  const bool holds =
      busy_->load(std::memory_order_relaxed) && now < last_unheld_ + trickle_interval;
  if (!holds) last_unheld_ = now;
  for (const auto& [id, end] : ends_) end.wire->hold_back(holds);
}

SourceState Wires::state_of(PeerId id) const {
  const Source& source = sources_.at(id);
  if (source.wire == 0) return {.is_new = source.is_new};
  const End& end = ends_.at(source.wire);
  return {source.wire, end.is_relayed, end.wire->silent_ticks() >= quiet_ticks};
}

void Wires::send(WireId wire, const Frame& frame) {
  if (const auto end = ends_.find(wire); end != ends_.end()) end->second.wire->send(frame);
}

bool Wires::has_room(WireId id) {
  const Wire& wire = *ends_.at(id).wire;
  const TimePoint now = Clock::now();
  if (wire.backlog_bytes() < usual_chunk_bytes) {
    last_room_ = now;
    return true;
  }
  if (!wire.is_sending()) {
    room_timer_.fire_by(now + std::clamp(now - last_room_, first_room_pause, longest_room_pause));
  }
  return false;
}

}  // namespace ferrule::publishing
