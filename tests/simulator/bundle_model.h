// Two ends of a bundle, each a real `BundleProtocol`, and model streams between them. Time moves in
// fixed steps and every choice comes from one seed. A broken rule throws a `Violation`.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <optional>
#include <set>

#include "engine/stream/bundle_protocol.h"
#include "tests/simulator/world.h"

namespace ferrule::simulator {

class BundleModel;

/// One end of a bundle. It also plays the handler, and checks all that the handler is told.
class BundleEnd final : BundleIo, StreamHandler {
 public:
  BundleEnd(BundleModel& model, int rank, BundleOptions options);

  void send(bool bulk);
  void close();
  /// As at the end of an epoch.
  bool let_go();
  /// Does what the reactor does after each callback.
  void settle();
  /// Whether all its frames have arrived, and all its payloads have come back.
  [[nodiscard]] bool done() const;

  ferrule::Counters counters;
  BundleProtocol protocol;
  TimePoint tick_at = never;
  bool closed = false;
  std::optional<Error> failure;
  std::uint64_t ticks_heard = 0;
  std::set<std::uint64_t> lent;               ///< The bulk frames that have not come back.
  std::multiset<std::uint64_t> held;          ///< Those that a stream is still reading.
  std::function<void()> in_callback = [] {};  ///< The handler's answer to any callback.

 private:
  [[nodiscard]] BundleEnd& other() const;

  void schedule_flush() override { flush_scheduled_ = true; }
  [[nodiscard]] TimePoint now() const override;
  void tick_by(TimePoint time) override { tick_at = std::min(tick_at, time); }
  void cancel_tick() override { tick_at = never; }
  void on_heard() override { ++ticks_heard; }
  void retire(std::unique_ptr<CarrierIo> stream) override { retired_.push_back(std::move(stream)); }

  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
  std::byte* place(const FrameHeader& /*header*/) override { std::abort(); }
  void on_placed(const FrameHeader& /*header*/) override { std::abort(); }
  void on_sent(std::uint64_t token) override;
  void on_closed(const Error& cause) override;

  BundleModel& model_;
  int rank_;
  bool flush_scheduled_ = false;
  std::vector<std::unique_ptr<CarrierIo>> retired_;
  std::uint64_t ordered_sent_ = 0;
  std::uint64_t ordered_taken_ = 0;
  std::uint64_t bulk_sent_ = 0;
  std::set<std::uint64_t> bulk_taken_;
};

/// A connection between the two ends. Each has a `ModelStream` on it.
struct Wire {
  struct Packet {
    Envelope envelope{};
    FrameHeader header{};
    std::vector<std::byte> copy{};        ///< The payload of an ordered frame.
    const std::byte* borrowed = nullptr;  ///< That of a bulk frame.
    std::size_t unwritten_bytes = 0;
    TimePoint due{};
    std::optional<ErrorCode> ending{};  ///< If set, this is no frame but the end of the stream.
  };

  struct Side {
    CarrierIo* stream = nullptr;  ///< Null once it has closed.
    std::deque<Packet> unwritten;
    std::deque<Packet> incoming;
    bool heard = false;
  };

  [[nodiscard]] bool open() const { return sides[0].stream && sides[1].stream; }

  Path path;
  std::size_t bytes_per_step;
  bool stalled = false;  ///< Nothing crosses it any more, not even a reset.
  std::array<Side, 2> sides{};
};

class BundleModel {
 public:
  static constexpr Duration step = 5ms;

  struct PathState {
    Duration round_trip;
    bool cut = false;  ///< Its wires stand still until it is restored, and dials fail.
    std::size_t dialling = 0;
    std::size_t frames = 0;  ///< How many have been sent on it, not counting empty envelopes.
  };

  /// Rank 0 dials. The bundle begins with one stream on the primary path.
  BundleModel(std::uint64_t seed, BundleOptions options, Duration round_trip = 20ms);

  /// Steps until `done` holds, for at most `limit`, and says whether it held.
  bool advance_until(Duration limit, const std::function<bool()>& done);
  void advance(Duration time);
  /// The end of that rank learns at once that the wire is broken. The other learns it from the
  /// reset that follows, unless the wire is stalled or its path is cut.
  void reset(Wire& wire, int rank, ErrorCode code = ErrorCode::unreachable);

  PathState& state_of(Path path) { return paths_[path == Path::backup]; }
  /// The oldest comes first.
  std::vector<Wire*> open_wires();
  [[nodiscard]] bool done() const { return ends[0].done() && ends[1].done(); }

  Random random;
  TimePoint now{};
  std::deque<BundleEnd> ends;  ///< By rank.
  std::uint64_t trace = 0;     ///< A digest of all that the ends have done, and when.
  /// Picks the frames that arrive corrupt.
  std::function<bool(const Envelope&)> corrupts = [](const Envelope&) { return false; };

 private:
  class ModelStream;

  void dial(Path path, std::size_t count);
  void connect(Path path);
  void write(Wire& wire, int rank);
  void read(Wire& wire, int rank);

  std::array<PathState, 2> paths_;
  std::multimap<TimePoint, Path> dials_;
  std::list<Wire> wires_;
};

}  // namespace ferrule::simulator
