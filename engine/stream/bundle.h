// Several TCP streams, on one or two paths, as one stream that outlives any of them.
//
// Small frames keep their order, on the oldest stream of the path in use. Bulk frames go to
// whichever stream has room, and may overtake. Each frame is kept until it is acknowledged. So when
// a stream fails, stalls or carries something corrupt, it is closed, and its frames go again on the
// others. The receiver drops what it already has.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>

#include "engine/loop/events.h"
#include "engine/stream/bundled_stream.h"
#include "engine/stream/path_meter.h"

namespace ferrule {

struct BundleOptions {
  int rank = 0;  ///< Of the other end, for the log.
  bool checksums = false;
  std::size_t streams = 0;                       ///< 0 adapts.
  std::size_t affordable_streams = max_streams;  ///< The most that it adapts to.
  bool has_backup = false;
  /// At the end that dials: asks that so many more streams are on their way on that path.
  std::function<void(Path, std::size_t)> dial;
};

class Bundle final : public Stream, BundledStream::Owner {
 public:
  /// It begins on the path of its first stream. The handler gets whole frames only.
  Bundle(Reactor& reactor, SlotPool& slots, BundleOptions options, Connection first, Path path,
         StreamHandler& handler);

  void add(Connection connection, Path path);

  bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) override;
  [[nodiscard]] std::size_t backlog_bytes() const override;
  void read_gauges(std::vector<Gauge>& gauges) const override;
  /// What it takes to keep the path full, and each of its streams.
  [[nodiscard]] std::size_t bytes_on_the_way() const;

 private:
  struct Carrier {
    std::unique_ptr<BundledStream> stream;
    std::uint32_t number;
    Path path;
    std::size_t unacknowledged_bytes = 0;

    bool writing = false;  ///< It has not handed its last slice to the kernel yet.
                           /// When it last delivered a slice, or began to owe one.
    struct {
      std::int64_t tick;
      std::uint64_t deliveries;
    } progress{};
    int silent_ticks = 0;  ///< In a row, and while another was heard.
    int heard_ticks = 0;
  };

  /// Counts the ticks in which a frame was sent again.
  struct Setbacks {
    int count = 0;
    std::int64_t tick = -1;
  };

  struct Ordered {
    FrameHeader header;
    std::vector<std::byte> payload;
  };

  struct Bulk {
    FrameHeader header;
    const std::byte* payload;
    std::uint64_t token;
    Carrier* carrier = nullptr;  ///< Null while it waits for one.

    bool borrowed = false;  ///< By its carrier.
    bool delivered = false;
    Setbacks setbacks{};
  };

  void close() override;
  void fail(const Error& cause);

  void flush();
  void send_ordered();
  Carrier* carrier_with_room();
  [[nodiscard]] Envelope envelope(Envelope::Content content, std::uint64_t number = 0) const;
  void on_delivered(std::uint64_t number);

  void release_if_done(std::uint64_t number);

  void on_envelope(const Envelope& envelope, const FrameHeader& header,
                   std::span<const std::byte> payload) override;
  void on_written(std::uint64_t number) override;
  void on_lost(BundledStream& stream, const Error& cause) override;

  void wake();
  void tick();
  [[nodiscard]] bool path_queues() const;
  void listen();
  void replace_sluggish();
  void drop(std::list<Carrier>::iterator carrier, const Error& cause);
  [[nodiscard]] bool endures(Setbacks& setbacks) const;
  void choose_path();
  void dial();
  [[nodiscard]] const Carrier* oldest_on_path() const;
  [[nodiscard]] std::size_t streams_on(Path path) const;
  [[nodiscard]] std::size_t streams_wanted() const;
  [[nodiscard]] bool busy() const { return !ordered_.empty() || !bulk_.empty(); }

  SlotPool& slots_;
  BundleOptions options_;
  StreamHandler& handler_;
  bool closed_ = false;
  Path path_;
  PathMeter meter_;
  std::list<Carrier> carriers_;  // The oldest first.
  std::uint32_t next_carrier_ = 0;
  Error last_loss_;
  Deferred flush_;

  Timer timer_;
  std::int64_t ticks_ = 0;
  TimePoint ticked_at_;
  int ticks_left_ = 0;  // It ticks only while frames move.
  int ticks_without_carrier_ = 0;
  bool has_sent_bulk_ = false;
  std::size_t their_streams_wanted_ = 0;

  std::deque<Ordered> ordered_;  // The front one has the number `ordered_acknowledged_`.
  std::uint64_t ordered_acknowledged_ = 0;
  const Carrier* ordered_carrier_ = nullptr;
  std::size_t ordered_sent_ = 0;  // How many at the front have gone to that carrier.
  Setbacks ordered_setbacks_;
  std::uint64_t ordered_taken_ = 0;

  std::map<std::uint64_t, Bulk> bulk_;
  std::set<std::uint64_t> waiting_;
  std::uint64_t next_bulk_ = 0;
  std::size_t delivered_bytes_ = 0;  // Since the last tick.
  std::uint64_t deliveries_ = 0;
  std::uint64_t bulk_taken_below_ = 0;
  std::set<std::uint64_t> bulk_taken_;  // Those above.
};

}  // namespace ferrule
