// This peer's part in the master's inquiry into failing links: it dials each of the other members
// that were named, sends packets of full size and has them sent back. Lives inside the first
// reactor.
#pragma once

#include <functional>
#include <list>

#include "collectives/runtime/link_target.h"
#include "collectives/runtime/test_end.h"

namespace ferrule {

class LinkChecks {
 public:
  /// Gets an error if this peer could not even try, for lack of descriptors. It may call `stop`.
  using Callback = std::function<void(const Result<Findings>&)>;

  LinkChecks(Reactor& reactor, SecretPtr secret, SendKnock send_knock, Callback callback);

  /// The callback follows within the inquiry's patience, unless `stop` comes first.
  void start(const Epoch& epoch, int rank, const Inquiry& inquiry);
  /// Takes the connection of another member's check.
  void echo(Connection connection);
  void stop();

 private:
  class Echo final : TestEnd {
   public:
    Echo(Reactor& reactor, Connection connection);
    [[nodiscard]] bool ended() const { return !stream_; }

   private:
    void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
    void on_closed(const Error&) override { stream_.reset(); }

    StreamPtr stream_;
  };

  class Check final : TestEnd {
   public:
    Check(LinkChecks& owner, std::uint32_t other, Routes routes, const FrameHeader& hello);
    /// A slow link passes with what it has carried, if it is still moving.
    [[nodiscard]] bool passed() const;

    const std::uint32_t rank;

   private:
    void send_more();
    void end(const Result<void>& outcome);
    void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
    void on_closed(const Error& cause) override { end(cause); }

    LinkChecks& owner_;
    RouteRacer racer_;
    StreamPtr stream_;
    std::uint64_t sent_bytes_ = 0;
    std::uint64_t echoed_bytes_ = 0;
    TimePoint echoed_at_;
  };

  void report();

  Reactor& reactor_;
  SecretPtr secret_;
  SendKnock send_knock_;
  Callback callback_;
  Timer timer_;
  Inquiry inquiry_;
  std::size_t running_ = 0;
  Result<void> own_fault_;
  std::list<Check> checks_;
  std::list<Echo> echoes_;
};

}  // namespace ferrule
