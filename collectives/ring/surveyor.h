// This peer's figures for the rates toward the others, and its part in a survey of the master's.
// Lives inside the first reactor.
#pragma once

#include <functional>
#include <unordered_map>

#include "collectives/ring/probe.h"
#include "engine/loop/events.h"
#include "master/control/messages.h"

namespace ferrule {

class Surveyor {
 public:
  struct Callbacks {
    /// Sends a probe frame of that many zeros.
    std::function<void(int rank, std::size_t bytes)> send_probe;
    std::function<bool(int rank)> is_relayed;
    std::function<void(const Survey&)> send_survey;
  };

  /// Comes exactly once, and in bounded time.
  using Done = std::function<void(bool succeeded)>;

  Surveyor(Reactor& reactor, Duration patience, Callbacks callbacks);

  /// Null once this peer is out.
  void begin_epoch(EpochPtr epoch, int rank);

  [[nodiscard]] bool is_fresh(PeerId peer, Duration max_age) const;
  void probe(PeerId peer, Done done);
  /// Hands in the figures, and waits until the master has a ring for that roster.
  void consult(std::uint64_t roster, std::uint64_t survey, Done done);
  [[nodiscard]] bool probing() const { return probe_.has_value(); }

  void on_echo(int rank, std::size_t bytes);
  void on_link_failed(int rank);
  /// Live traffic refreshes the figure toward the next peer of the ring.
  void on_loads(std::span<const LinkLoad> loads);
  void on_master_open();
  void on_heartbeat_reply(const HeartbeatReply& reply);

 private:
  struct Figure {
    std::uint64_t bytes_per_second = 0;  ///< 0 if the two cannot connect.
    TimePoint time;
  };

  void send_due_frames();
  void finish(bool succeeded);

  Callbacks callbacks_;
  Duration patience_;
  Timer timer_;
  EpochPtr epoch_;
  int next_in_ring_ = 0;
  std::unordered_map<PeerId, Figure> figures_;
  // One of these two at a time.
  std::optional<Probe> probe_;
  std::optional<Survey> survey_;
  int probed_ = 0;
  Done done_;
};

}  // namespace ferrule
