// The way to one other peer. Its user sends frames, and knows nothing of dialling,
// of the kind of stream underneath, or of the pings that prove it alive.
//
// One end dials, usually the lower rank, so a pair shares its streams and acknowledgements ride on
// its data. If the other needs the link first, it knocks: it connects, says hello, and is dialled
// back. Where it cannot connect, it knocks through the master.
//
// A link is one TCP stream, unless its path is long or its terms ask for more. Then it is a bundle.
//
// A link can outlive its epoch. Each end then says when it has begun the next one, and sends
// nothing else until it has heard the same. If the other end has closed instead, the link opens
// afresh.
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
  virtual void on_remote(int rank, const FrameHeader& header, const RemotePayload& payload) = 0;
  virtual void on_sent(std::uint64_t token) = 0;
  /// May be called from `Link::send`. It must not destroy the link.
  virtual void on_link_failed(int rank, const Error& cause) = 0;

 protected:
  ~LinkHandler() = default;
};

struct LinkTarget {
  int rank = 0;
  bool we_dial = false;
  bool opens_at_once = false;  ///< The other end may be unable to knock.
  bool knocks_by_master = false;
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
  std::size_t sprinters = 0;
};

class Link final : StreamHandler {
 public:
  Link(Reactor& reactor, SlotPool& slots, LinkTarget target, LinkHandler& handler);

  /// Dials or knocks, unless that has happened.
  void open(bool expect_direct = true);
  /// Takes the other peer's connection, or answers its knock.
  void accept(Greeting greeting);
  /// Answers a knock that came through the master.
  void on_knock();
  /// As `Stream::send`. A frame for a link that has failed is dropped.
  bool send(const FrameHeader& header, const std::byte* payload = nullptr, std::uint64_t token = 0);

  /// The epoch has ended. Gives up the handler's memory, and calls it no more until `carry_over`.
  /// False if the link is not fit to be kept. Then it must be destroyed.
  [[nodiscard]] bool suspend() noexcept;
  /// Into the next epoch, in which the same end dials.
  void carry_over(LinkTarget target);
  /// As `Stream::forsake`.
  void forsake() {
    if (stream_) stream_->forsake();
  }
  [[nodiscard]] bool we_dial() const { return target_.we_dial; }

  /// To be called at intervals while something depends on the link. It fails the link after
  /// `patience` calls in a row between which nothing arrived.
  void check_alive(int patience, Duration interval);
  /// Nothing has come back yet, so the other peer may not know of the link, and cannot watch it.
  [[nodiscard]] bool unproven() const {
    if (phase_ == Phase::awaiting) return !queued_.empty();
    return opened_ && !failed_ && (!stream_ || stream_->arrivals() == 0);
  }

  /// They count from the start of this epoch.
  void read_gauges(std::vector<Gauge>& gauges) const;
  /// As `Bundle::bytes_on_the_way`.
  [[nodiscard]] std::size_t bytes_on_the_way() const {
    return bundle_ != nullptr ? bundle_->bytes_on_the_way() : 0;
  }
  /// Its bytes pass through a relay.
  [[nodiscard]] bool relayed() const { return relayed_; }

 private:
  struct Queued {
    FrameHeader header;
    const std::byte* payload;
    std::uint64_t token;
  };

  enum class Phase : std::uint8_t {
    current,
    suspended,
    awaiting,  ///< This end has carried the stream over, and the other has not said so yet.
  };

  [[nodiscard]] std::optional<Duration> lending_patience() const;
  Result<StreamPtr> dial_locally();
  void dial_or_knock(bool expect_direct);
  void on_connection(Connection connection, Path path);
  void adopt(Connection connection, HelloTerms terms);
  void begin(StreamPtr stream);
  void send_queued();
  /// Both ends have carried the stream over.
  void meet();
  void discard_stream();
  void start_afresh();
  void fail(const Error& cause);

  void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
  [[nodiscard]] bool ignores(const FrameHeader& header) const override;
  std::byte* place(const FrameHeader& header) override;
  void on_placed(const FrameHeader& header) override;
  void on_remote(const FrameHeader& header, const RemotePayload& payload) override;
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

  Phase phase_ = Phase::current;
  std::uint64_t epochs_outlived_ = 0;  // By this stream.
  std::uint64_t their_epoch_ = 0;      // The last one that the other end has announced.
  std::vector<Gauge> gauges_at_start_;
};

}  // namespace ferrule
