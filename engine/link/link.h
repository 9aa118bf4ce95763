// The way to one other peer for one epoch. Its user sends frames, and knows nothing of dialling,
// of the kind of stream underneath, or of the pings that prove it alive.
//
// One end dials, usually the lower rank, so a pair shares its streams and acknowledgements ride on
// its data. If the other needs the link first, it knocks: it connects, says hello, and is dialled
// back.
//
// A link is one TCP stream, unless its path is long or its terms ask for more. Then it is a bundle.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/link/link_hello.h"
#include "engine/link/route_racer.h"
#include "engine/net/acceptor.h"
#include "engine/stream/bundle.h"

namespace ferrule {

/// As `StreamHandler`, with the rank at the other end.
class LinkHandler {
 public:
  virtual void on_frame(int rank, const FrameHeader& header,
                        std::span<const std::byte> payload) = 0;
  virtual std::byte* place(int rank, const FrameHeader& header) = 0;
  virtual void on_placed(int rank, const FrameHeader& header) = 0;
  virtual void on_sent(std::uint64_t token) = 0;
  /// May be called from `Link::send`. It must not destroy the link.
  virtual void on_link_failed(int rank, const Error& cause) = 0;

 protected:
  ~LinkHandler() = default;
};

struct LinkTarget {
  int rank = 0;
  bool we_dial = false;
  Routes routes;
  /// Where it takes shared memory, if it is on this host.
  std::optional<Address> local_address;
  FrameHeader hello;
  Duration timeout{};  ///< An idle connection is probed five times within it.
  ZeroCopy zero_copy = ZeroCopy::automatic;
  bool allows_clear_data = false;
  bool checksums = false;
  std::size_t streams = 0;  ///< 0 adapts.
  std::size_t affordable_streams = max_streams;
};

class Link final : StreamHandler {
 public:
  Link(Reactor& reactor, SlotPool& slots, LinkTarget target, LinkHandler& handler);

  /// Dials or knocks, unless that has happened.
  void open(bool expect_direct = true);
  /// Takes the other peer's connection, or answers its knock.
  void accept(Greeting greeting);
  /// As `Stream::send`. A frame for a link that has failed is dropped.
  bool send(const FrameHeader& header, const std::byte* payload = nullptr, std::uint64_t token = 0);

  /// To be called at intervals while something depends on the link. It fails the link after
  /// `patience` calls in a row between which nothing arrived.
  void check_alive(int patience, Duration interval);
  /// Nothing has come back yet, so the other peer may not know of the link, and cannot watch it.
  [[nodiscard]] bool unproven() const {
    return opened_ && !failed_ && (!stream_ || stream_->arrivals() == 0);
  }

  void read_gauges(std::vector<Gauge>& gauges) const;
  /// As `Bundle::bytes_on_the_way`.
  [[nodiscard]] std::size_t bytes_on_the_way() const {
    return bundle_ != nullptr ? bundle_->bytes_on_the_way() : 0;
  }
  /// Its bytes pass through a third member.
  [[nodiscard]] bool relayed() const { return relayed_; }

 private:
  struct Queued {
    FrameHeader header;
    const std::byte* payload;
    std::uint64_t token;
  };

  Result<StreamPtr> dial_locally();
  void on_connection(Connection connection, Path path);
  void adopt(Connection connection, HelloTerms terms);
  void begin(StreamPtr stream);

  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
  std::byte* place(const FrameHeader& header) override;
  void on_placed(const FrameHeader& header) override;
  void on_sent(std::uint64_t token) override;
  void on_closed(const Error& cause) override;

  Reactor& reactor_;
  SlotPool& slots_;
  LinkTarget target_;
  LinkHandler& handler_;
  bool opened_ = false;
  bool failed_ = false;
  bool relayed_ = false;
  RouteRacer racer_;
  StreamPtr stream_;
  Bundle* bundle_ = nullptr;  // `stream_`, if it is one.
  std::vector<Queued> queued_;
  std::uint64_t arrivals_seen_ = 0;
  int silent_checks_ = 0;
};

}  // namespace ferrule
