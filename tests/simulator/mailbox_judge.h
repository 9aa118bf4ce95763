// Sees every send and receive, and throws a `Violation` when one breaks a guarantee.
#pragma once

#include <deque>

#include "collectives/calls/operation.h"
#include "tests/simulator/world.h"

namespace ferrule::simulator {

/// A send or a receive, with its buffer.
struct MessageCall {
  PeerId owner = 0;
  std::size_t number = 0;  ///< Counts the calls of all peers, in the order in which they are made.
  std::shared_ptr<Transmission> call;
  std::array<std::uint64_t, 2> words{};  ///< Those of a send hold its number.
  bool ended = false;
  bool lost = false;                   ///< Its peer died or aborted before it ended.
  const MessageCall* other = nullptr;  ///< The other end, once the data has been received.

  [[nodiscard]] bool pending() const { return !ended && !lost; }
  [[nodiscard]] bool failed_with(ErrorCode code) const {
    return ended && !call->outcome && call->outcome.error().code == code;
  }
};

class MailboxJudge {
 public:
  /// `grace` is the time that a new epoch may take to stop a message that timed out while moving.
  MailboxJudge(World& world, Duration grace) : world_(world), grace_(grace) {}

  /// Returns the record, for the caller to fill in.
  MessageCall& add(PeerId owner);
  /// Judges the calls that the peer's last step has ended, in the epoch that it is in.
  void after_step(PeerId peer, const Epoch& epoch, bool aborted);
  void on_gone(PeerId peer);
  /// For when all faults are long over, and only calls with distant deadlines are left.
  void check_calm() const;
  void check_all_ended() const;

  template <class... Args>
  static void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
    if (!holds) throw Violation(fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  void judge_receipt(MessageCall& receive, const Epoch& epoch);
  [[nodiscard]] bool has_ground(const MessageCall& failed, const Epoch& epoch) const;
  void count(const MessageCall& ended);

  World& world_;
  Duration grace_;
  std::deque<MessageCall> calls_;
};

}  // namespace ferrule::simulator
