#include "tests/simulator/bundle_model.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace ferrule::simulator {
namespace {

using Content = Envelope::Content;

constexpr std::size_t max_bulk_bytes = 4 * max_copied_bytes;
constexpr std::size_t payload_offsets = 251;

void require(bool kept, const char* rule) {
  if (!kept) throw Violation(rule);
}

/// The payload of the frame with that number. Those of its neighbours differ from it.
const std::byte* payload_of(std::uint64_t number) {
  static const auto pattern = [] {
    std::vector<std::byte> bytes(max_bulk_bytes + payload_offsets);
    for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] = static_cast<std::byte>(at);
    return bytes;
  }();
  return &pattern[number % payload_offsets];
}

}  // namespace

// The ends.

BundleEnd::BundleEnd(BundleModel& model, int rank, BundleOptions options)
    : protocol(std::move(options), Path::primary, model.state_of(Path::primary).round_trip, *this,
               *this, counters),
      model_(model),
      rank_(rank) {}

BundleEnd& BundleEnd::other() const { return model_.ends[1 - rank_]; }

TimePoint BundleEnd::now() const { return model_.now; }

void BundleEnd::send(bool bulk) {
  if (closed) return;
  Random& random = model_.random;
  FrameHeader header{.kind = FrameKind::slice, .call = bulk ? bulk_sent_++ : ordered_sent_++};
  header.length = bulk ? random.one_of({max_copied_bytes + 1, max_bulk_bytes})
                       : random.one_of<std::size_t>({0, 8, 8, 100, 100, max_copied_bytes});
  if (bulk) lent.insert(header.call);
  require(protocol.send(header, payload_of(header.call), header.call) != bulk,
          "only a bulk frame is borrowed");
}

void BundleEnd::close() {
  if (!std::exchange(closed, true)) protocol.close();
}

bool BundleEnd::let_go() {
  if (!protocol.let_go()) return false;
  require(held.empty(), "a bundle that has let go reads no payload");
  lent.clear();
  return true;
}

void BundleEnd::settle() {
  if (std::exchange(flush_scheduled_, false)) protocol.flush();
  retired_.clear();
  require(!closed || (held.empty() && tick_at == never), "a closed bundle lets go of everything");
}

bool BundleEnd::done() const { return lent.empty() && other().ordered_taken_ == ordered_sent_; }

void BundleEnd::on_frame(const FrameHeader& header, std::span<const std::byte> payload) {
  require(!closed, "a closed bundle is silent");
  if (header.kind == FrameKind::pong) return;
  require(header.kind == FrameKind::slice && payload.size() == header.length &&
              (payload.empty() ||
               std::memcmp(payload.data(), payload_of(header.call), payload.size()) == 0),
          "a frame arrives as it was sent");
  if (header.length > max_copied_bytes) {
    require(bulk_taken_.insert(header.call).second, "a bulk frame arrives once");
  } else {
    require(header.call == ordered_taken_++, "ordered frames arrive once and in order");
  }
  in_callback();
}

void BundleEnd::on_sent(std::uint64_t token) {
  require(!closed, "a closed bundle is silent");
  require(lent.erase(token) == 1, "a payload comes back once");
  require(other().bulk_taken_.contains(token), "a payload comes back only after its delivery");
  require(!held.contains(token), "a payload comes back only when no stream reads it");
  model_.trace = mix(model_.trace, token);
  in_callback();
}

void BundleEnd::on_closed(const Error& cause) {
  require(!std::exchange(closed, true), "a closed bundle is silent");
  failure = cause;
  // A link closes the bundle that has failed.
  protocol.close();
}

// The streams.

class BundleModel::ModelStream final : public CarrierIo {
 public:
  ModelStream(BundleModel& model, Wire& wire, int rank)
      : model_(model), path_(model.state_of(wire.path)), wire_(&wire), rank_(rank) {
    side().stream = this;
  }

  void send(const Envelope& envelope, const FrameHeader& header,
            const std::byte* payload) override {
    Wire::Packet packet{envelope, header};
    packet.unwritten_bytes = sizeof(header) + header.length;
    if (envelope.content == Content::bulk) {
      require(model_.ends[rank_].lent.contains(header.call) || header.kind == FrameKind::pong,
              "only a lent payload is sent");
      model_.ends[rank_].held.insert(header.call);
      packet.borrowed = payload;
    } else {
      packet.copy.assign(payload, payload + header.length);
    }
    side().unwritten.push_back(std::move(packet));
    path_.frames += envelope.content != Content::none;
    note({static_cast<std::uint64_t>(envelope.content), envelope.number, envelope.ordered_taken,
          envelope.streams_wanted, envelope.busy, header.call, backlog_bytes()});
  }

  bool let_go() override {
    std::multiset<std::uint64_t>& held = model_.ends[rank_].held;
    for (Wire::Packet& packet : side().unwritten) {
      if (packet.borrowed == nullptr) continue;
      held.erase(held.find(packet.header.call));
      packet.copy.assign(packet.borrowed, packet.borrowed + packet.header.length);
      packet.borrowed = nullptr;
    }
    return true;
  }

  void close(bool orderly) override {
    if (wire_ == nullptr) return;
    std::multiset<std::uint64_t>& held = model_.ends[rank_].held;
    for (const Wire::Packet& packet : side().unwritten) {
      if (packet.borrowed != nullptr) held.erase(held.find(packet.header.call));
    }
    side() = {};
    // A reset discards what the other end has not read.
    std::deque<Wire::Packet>& theirs = wire_->sides[1 - rank_].incoming;
    if (!orderly) theirs.clear();
    theirs.push_back({.due = model_.now + path_.round_trip / 2,
                      .ending = orderly ? ErrorCode::closed : ErrorCode::unreachable});
    wire_ = nullptr;
    note({orderly});
  }

  [[nodiscard]] std::size_t backlog_bytes() const override {
    std::size_t bytes = 0;
    for (const Wire::Packet& packet : side().unwritten) bytes += packet.unwritten_bytes;
    return bytes;
  }

  [[nodiscard]] Gauge gauge() const override {
    require(wire_ != nullptr, "a closed stream is not used");
    const auto time = std::chrono::duration_cast<std::chrono::microseconds>(path_.round_trip);
    return {.round_trip = time, .least_round_trip = time};
  }

  bool heard() override { return std::exchange(side().heard, false); }

 private:
  [[nodiscard]] Wire::Side& side() const {
    require(wire_ != nullptr, "a closed stream is not used");
    return wire_->sides[rank_];
  }

  void note(std::initializer_list<std::uint64_t> words) {
    model_.trace = mix(mix(model_.trace, identity_), model_.now.time_since_epoch().count());
    for (const std::uint64_t word : words) model_.trace = mix(model_.trace, word);
  }

  BundleModel& model_;
  PathState& path_;
  Wire* wire_;  // Null once it has closed.
  int rank_;
  std::uint64_t identity_ = model_.random.next();
};

// The network.

BundleModel::BundleModel(std::uint64_t seed, BundleOptions options, Duration round_trip)
    : random(seed), paths_{PathState{round_trip}, PathState{2 * round_trip}} {
  BundleOptions dialling = options;
  dialling.rank = 1;
  dialling.dial = [this](Path path, std::size_t count) { dial(path, count); };
  ends.emplace_back(*this, 0, std::move(dialling));
  ends.emplace_back(*this, 1, std::move(options));
  connect(Path::primary);
}

void BundleModel::dial(Path path, std::size_t count) {
  trace = mix(trace, count);
  for (PathState& state = state_of(path); state.dialling < count; ++state.dialling) {
    dials_.emplace(now + state.round_trip + random.up_to(state.round_trip), path);
  }
}

void BundleModel::connect(Path path) {
  if (state_of(path).cut || ends[0].closed || ends[1].closed) return;
  Wire& wire = wires_.emplace_back(Wire{path, random.one_of<std::size_t>({8'000, 20'000, 50'000})});
  for (const int rank : {0, 1}) {
    ends[rank].protocol.add(std::make_unique<ModelStream>(*this, wire, rank), path);
  }
}

void BundleModel::reset(Wire& wire, int rank, ErrorCode code) {
  CarrierIo* stream = wire.sides[rank].stream;
  if (stream == nullptr) return;
  stream->close(false);
  ends[rank].protocol.on_lost(*stream, {code, "the wire broke"});
  ends[rank].settle();
}

void BundleModel::write(Wire& wire, int rank) {
  Wire::Side& ours = wire.sides[rank];
  Wire::Side& theirs = wire.sides[1 - rank];
  for (std::size_t room = wire.bytes_per_step; room > 0 && !ours.unwritten.empty();) {
    Wire::Packet& packet = ours.unwritten.front();
    const std::size_t bytes = std::min(room, packet.unwritten_bytes);
    room -= bytes;
    packet.unwritten_bytes -= bytes;
    if (packet.unwritten_bytes > 0) {
      theirs.heard = true;
      return;
    }
    packet.due = now + state_of(wire.path).round_trip / 2;
    const Wire::Packet& written = theirs.incoming.emplace_back(std::move(packet));
    ours.unwritten.pop_front();
    if (written.borrowed == nullptr) continue;
    ends[rank].held.erase(ends[rank].held.find(written.header.call));
    ends[rank].protocol.on_written(written.envelope.number);
  }
}

void BundleModel::read(Wire& wire, int rank) {
  Wire::Side& ours = wire.sides[rank];
  while (ours.stream != nullptr && !ours.incoming.empty() && ours.incoming.front().due <= now) {
    const Wire::Packet packet = std::move(ours.incoming.front());
    ours.incoming.pop_front();
    if (packet.ending) return reset(wire, rank, *packet.ending);
    if (corrupts(packet.envelope)) return reset(wire, rank, ErrorCode::protocol);
    ours.heard = true;
    const std::byte* payload = packet.borrowed != nullptr ? packet.borrowed : packet.copy.data();
    ends[rank].protocol.on_envelope(packet.envelope, packet.header,
                                    {payload, packet.header.length});
  }
}

bool BundleModel::advance_until(Duration limit, const std::function<bool()>& done) {
  for (const TimePoint deadline = now + limit; !done(); now += step) {
    if (now >= deadline) return false;
    while (!dials_.empty() && dials_.begin()->first <= now) {
      const Path path = dials_.extract(dials_.begin()).mapped();
      --state_of(path).dialling;
      connect(path);
    }
    for (const int rank : {0, 1}) {
      BundleEnd& end = ends[rank];
      end.settle();
      for (Wire& wire : wires_) {
        if (wire.stalled || state_of(wire.path).cut) continue;
        write(wire, rank);
        read(wire, rank);
        end.settle();
      }
      if (end.tick_at > now) continue;
      end.tick_at = never;
      end.protocol.tick();
      end.settle();
    }
    wires_.remove_if(
        [](const Wire& wire) { return !wire.sides[0].stream && !wire.sides[1].stream; });
  }
  return true;
}

void BundleModel::advance(Duration time) {
  advance_until(time, [] { return false; });
}

std::vector<Wire*> BundleModel::open_wires() {
  std::vector<Wire*> open;
  for (Wire& wire : wires_) {
    if (wire.open()) open.push_back(&wire);
  }
  return open;
}

}  // namespace ferrule::simulator
