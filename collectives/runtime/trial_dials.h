// This peer's part in placing a newcomer in the network: it dials whom the master names, times the
// round trip and perhaps the rate, and answers the dials of others. Lives inside the first reactor.
#pragma once

#include <array>
#include <functional>
#include <list>

#include "collectives/ring/probe.h"
#include "collectives/runtime/test_end.h"
#include "engine/net/dialer.h"
#include "master/control/messages.h"

namespace ferrule {

class TrialDials {
 public:
  /// It calls nothing back.
  using Callback = std::function<void(const TrialResult&)>;

  TrialDials(Reactor& reactor, SecretPtr secret, Duration peer_timeout, Callback callback);

  /// The callback follows in bounded time, unless `stop` comes first.
  void start(const TrialDial& request, const std::string& address, bool tries_backup);
  /// Takes the connection of another peer's trial.
  void echo(Connection connection);
  void stop();

 private:
  /// Drops each frame, and says how long it was.
  class Echo final : TestEnd {
   public:
    Echo(Reactor& reactor, Connection connection);
    [[nodiscard]] bool ended() const { return !stream_; }

   private:
    void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
    std::byte* place(const FrameHeader& header) override;
    void on_placed(const FrameHeader& header) override { on_frame(header, {}); }
    void on_closed(const Error&) override { stream_.reset(); }

    std::vector<std::byte> sink_;
    StreamPtr stream_;
  };

  class Dial final : TestEnd {
   public:
    Dial(TrialDials& owner, const TrialDial& request, std::span<const std::string> addresses,
         Callback done);
    [[nodiscard]] bool ended() const { return ended_; }

   private:
    void on_dialled(std::size_t index, Result<Connection> connection);
    void on_timer();
    void send(std::size_t bytes);
    void end(const std::string& fault);
    void on_frame(const FrameHeader& header, std::span<const std::byte> payload) override;
    void on_closed(const Error& cause) override;

    TrialDials& owner_;
    Callback done_;
    PeerId target_;
    bool measures_rate_;
    TrialResult result_;
    TimePoint give_up_at_;
    Timer timer_;
    std::array<std::unique_ptr<Dialer>, 2> dialers_;  // On the primary and the backup network.
    StreamPtr stream_;
    int echoes_ = 0;
    std::optional<Probe> probe_;
    bool ended_ = false;
  };

  void widen(const TrialDial& request, std::span<const std::string> addresses,
             const TrialResult& narrow);

  Reactor& reactor_;
  SecretPtr secret_;
  Duration peer_timeout_;
  Callback callback_;
  std::list<Dial> dials_;
  std::list<Echo> echoes_;
};

}  // namespace ferrule
