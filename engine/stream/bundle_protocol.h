// One end of a bundle, without its sockets and its timer, so that a simulator can drive it.
//
// `Retransmitter` says what is to be sent, and `PathChooser` says on which stream. They do not know
// each other: this class passes each event to both, and tells the handler what came of it. The
// handler may send or close in any callback, so it is called only when both are up to date.
#pragma once

#include "engine/stream/path_chooser.h"
#include "engine/stream/retransmitter.h"
#include "engine/stream/stream.h"

namespace ferrule {

class BundleIo {
 public:
  /// Calls `flush` once after the current callback, however often it is asked to.
  virtual void schedule_flush() = 0;
  [[nodiscard]] virtual TimePoint now() const = 0;
  /// Calls `tick` once, at `time` or at the time already set, whichever is earlier.
  virtual void tick_by(TimePoint time) = 0;
  /// It must allocate nothing.
  virtual void cancel_tick() = 0;
  /// Something has come since the last tick, be it part of a frame.
  virtual void on_heard() = 0;
  /// Destroys a closed stream after the current callback, which may be the stream's own.
  virtual void retire(std::unique_ptr<CarrierIo> stream) = 0;

 protected:
  ~BundleIo() = default;
};

class BundleProtocol {
 public:
  /// `path` and `round_trip` are those of the first stream, which the caller adds next.
  BundleProtocol(BundleOptions options, Path path, Duration round_trip, BundleIo& io,
                 StreamHandler& handler, Counters& counters);

  /// Whether it has too many streams to add another.
  [[nodiscard]] bool full() const { return chooser_.full(); }
  void add(std::unique_ptr<CarrierIo> stream, Path path);
  /// Sends every frame for which a stream has room.
  void flush();
  void tick();

  /// After `let_go`, the other end has turned out to have kept the bundle too.
  void carry_on() { may_be_closed_ = false; }
  /// The other end has a new rank, by which the log calls it.
  void rename(int rank) { chooser_.rename(rank); }

  // As in `Stream`.
  bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token);
  [[nodiscard]] bool let_go();
  void close();
  [[nodiscard]] std::size_t backlog_bytes() const;
  void read_gauges(std::vector<Gauge>& gauges) const;

  [[nodiscard]] std::size_t bytes_on_the_way() const { return chooser_.bytes_on_the_way(); }

  // As in `BundledStream::Owner`.
  void on_envelope(const Envelope& envelope, const FrameHeader& header,
                   std::span<const std::byte> payload);
  void on_written(std::uint64_t number);
  void on_lost(const CarrierIo& stream, const Error& cause);

 private:
  [[nodiscard]] Envelope envelope(Envelope::Content content, std::uint64_t number = 0) const;
  void send_on_carrier(const Retransmitter::Outgoing& frame);
  void on_delivered(std::uint64_t number);
  void release_if_done(std::uint64_t number);

  void wake();
  void drop(Carrier& carrier, const Error& cause);
  void fail(const Error& cause);

  BundleIo& io_;
  StreamHandler& handler_;
  Counter& corrupt_frames_;
  Retransmitter retransmitter_;
  PathChooser chooser_;
  bool closed_ = false;
  bool may_be_closed_ = false;  // At the other end, whose close can come as a reset.
  Error last_loss_;

  TimePoint ticked_at_;
  int ticks_left_ = 0;  // It ticks only while frames move.
  int ticks_without_carrier_ = 0;
};

}  // namespace ferrule
