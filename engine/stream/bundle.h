// Several TCP streams, on one or two paths, as one stream that outlives any of them.
//
// Small frames keep their order, on the oldest stream of the path in use. Bulk frames go to
// whichever stream has room, and may overtake. Each frame is kept until it is acknowledged. So when
// a stream fails, stalls or carries something corrupt, it is closed, and its frames go again on the
// others. The receiver drops what it already has.
//
// `BundleProtocol` decides all of that. This class only connects it to the sockets and the reactor.
#pragma once

#include "engine/loop/events.h"
#include "engine/stream/bundle_protocol.h"
#include "engine/stream/bundled_stream.h"

namespace ferrule {

class Bundle final : public Stream, BundledStream::Owner, BundleIo {
 public:
  /// It begins on the path of its first stream. The handler gets whole frames only.
  Bundle(Reactor& reactor, SlotPool& slots, BundleOptions options, Connection first, Path path,
         StreamHandler& handler);

  void add(Connection connection, Path path);

  bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) override {
    FrameHeader copied = header;
    copied.lent = false;
    return protocol_.send(copied, payload, token);
  }
  bool let_go() override { return protocol_.let_go(); }
  void carry_on() { protocol_.carry_on(); }
  void rename(int rank) { protocol_.rename(rank); }
  [[nodiscard]] std::size_t backlog_bytes() const override { return protocol_.backlog_bytes(); }
  void read_gauges(std::vector<Gauge>& gauges) const override { protocol_.read_gauges(gauges); }
  /// What it takes to keep the path full, and each of its streams.
  [[nodiscard]] std::size_t bytes_on_the_way() const { return protocol_.bytes_on_the_way(); }

 private:
  void close() override { protocol_.close(); }

  void on_envelope(const Envelope& envelope, const FrameHeader& header,
                   std::span<const std::byte> payload) override;
  void on_written(std::uint64_t number) override { protocol_.on_written(number); }
  void on_lost(BundledStream& stream, const Error& cause) override {
    protocol_.on_lost(stream, cause);
  }

  void schedule_flush() override { flush_.schedule(); }
  [[nodiscard]] TimePoint now() const override { return Clock::now(); }
  void tick_by(TimePoint time) override { timer_.fire_by(time); }
  void cancel_tick() override { timer_.cancel(); }
  void on_heard() override { ++arrivals_; }
  void retire(std::unique_ptr<CarrierIo> stream) override;

  SlotPool& slots_;
  bool checksums_;
  BundleProtocol protocol_;
  Deferred flush_;
  Timer timer_;
};

}  // namespace ferrule
