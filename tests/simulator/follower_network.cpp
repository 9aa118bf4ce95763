#include "tests/simulator/follower_network.h"

#include <algorithm>

namespace ferrule::simulator {
namespace {

/// What the kernels hold for a receiver that does not read.
constexpr std::size_t most_unread_frames = 16;
/// Simulated chunks are tiny, so headers and lists of hashes are scaled down to this.
constexpr std::size_t frame_overhead_bytes = 2;

bool carries_tensors(const publishing::Frame& frame) {
  return frame.kind == FrameKind::chunk || frame.kind == FrameKind::patch;
}

}  // namespace

void FollowerNetwork::add(Station& station) {
  stations_.push_back(&station);
  station.id = station.host = stations_.size();
}

std::pair<FollowerNetwork::Wire::End&, FollowerNetwork::Wire::End&> FollowerNetwork::ends_of(
    WireId wire, const Station& from) {
  Wire& both = wires_[wire - 1];
  if (both.asker.station == &from) return {both.asker, both.source};
  return {both.source, both.asker};
}

WireId FollowerNetwork::open(Station& asker, Station& source, bool is_relayed) {
  wires_.push_back({{&asker}, {&source}, is_relayed});
  send(wires_.size(), source, {});
  return wires_.size();
}

/// Returns when the frame has passed its narrowest link.
TimePoint FollowerNetwork::transmit(Station& from, Station& to, const publishing::Frame& frame) {
  const std::size_t bytes = carries_tensors(frame) ? frame.payload->size() : 0;
  Bottleneck* inlet = from.place.site != to.place.site ? &site_inlets.at(to.place.site) : nullptr;
  TimePoint done = world_.now();
  for (Bottleneck* link : {&from.uplink, inlet, &to.downlink}) {
    if (link == nullptr) continue;
    const std::chrono::duration<double> time(static_cast<double>(bytes + frame_overhead_bytes) /
                                             link->bytes_per_second);
    link->free_at = std::max(link->free_at, world_.now()) + std::chrono::ceil<Duration>(time);
    link->carried_bytes += bytes;
    done = std::max(done, link->free_at);
  }
  return done;
}

void FollowerNetwork::corrupt(publishing::Frame& frame) {
  --corruptions;
  world_.count(Counter::follower_fault_corrupt_frame);
  frame.payload = publishing::copy_of(frame.payload->bytes());
  frame.payload->data()[world_.random.below(frame.payload->size())] ^= std::byte{4};
}

void FollowerNetwork::send(WireId wire, const Station& from, publishing::Frame frame) {
  const auto [own, other] = ends_of(wire, from);
  if (!own.is_open) return;
  if (!frame.payload) frame.payload = publishing::copy_of({});
  const bool is_hashed = carries_tensors(frame) || frame.kind == FrameKind::manifest;
  if (is_hashed && corruptions > 0 && world_.random.percent(30)) corrupt(frame);
  // A wire takes one frame while the one before it is still leaving.
  own.room_at = own.last_leaves_at;
  own.last_leaves_at = std::max(own.last_leaves_at, transmit(*own.station, *other.station, frame));
  ++own.unread;
  own.pipe.last_arrival = std::max(own.pipe.last_arrival, own.last_leaves_at + world_.latency);
  world_.at(world_.arrival(from, *other.station, own.pipe), other.station,
            [this, wire, &from, frame = std::move(frame)] { deliver(wire, from, frame); });
}

void FollowerNetwork::deliver(WireId wire, const Station& from, const publishing::Frame& frame) {
  const auto [sender, receiver] = ends_of(wire, from);
  if (sender.unread-- == most_unread_frames) sender.station->wake_by(world_.now());
  if (receiver.is_open && !wires_[wire - 1].is_reset) receiver.station->on_frame(wire, frame);
}

bool FollowerNetwork::has_room(WireId wire, Station& from) {
  const Wire::End& own = ends_of(wire, from).first;
  if (own.unread >= most_unread_frames) return false;
  if (own.room_at > world_.now()) from.wake_by(own.room_at);
  return own.room_at <= world_.now();
}

void FollowerNetwork::tell_closed(WireId wire, Wire::End& end, TimePoint time) {
  world_.at(time, end.station, [wire, &end] {
    if (std::exchange(end.is_open, false)) end.station->on_wire_closed(wire);
  });
}

void FollowerNetwork::close(WireId wire, const Station& from) {
  const auto [own, other] = ends_of(wire, from);
  if (!std::exchange(own.is_open, false)) return;
  tell_closed(wire, other, world_.arrival(from, *other.station, own.pipe));
}

void FollowerNetwork::reset_any() {
  std::vector<WireId> open;
  for (WireId id = 1; id <= wires_.size(); ++id) {
    if (wire(id).asker.is_open && wire(id).source.is_open) open.push_back(id);
  }
  if (open.empty()) return;
  const WireId id = open[world_.random.below(open.size())];
  Wire& chosen = wires_[id - 1];
  world_.count(Counter::follower_fault_wire_reset);
  world_.trace("", "wire {} is reset", id);
  chosen.is_reset = true;
  for (Wire::End* end : {&chosen.asker, &chosen.source}) {
    tell_closed(id, *end, world_.now() + world_.random.up_to(2 * world_.latency));
  }
}

}  // namespace ferrule::simulator
