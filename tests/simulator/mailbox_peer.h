// The production `Mailbox` of one peer, over a model of its links and its executor.
#pragma once

#include <map>

#include "collectives/runtime/mailbox.h"
#include "tests/simulator/mailbox_judge.h"

namespace ferrule::simulator {

class MailboxPeer;

/// What the peers share.
struct MailboxGroup {
  World& world;
  MailboxJudge& judge;
  std::function<void()> end_epoch;  ///< Asks the master for a new one.
  std::deque<MailboxPeer>& peers;   ///< Their ids count from 1.
};

class MailboxPeer final : public Process, MailboxIo {
 public:
  MailboxPeer(MailboxGroup& group, PeerId id);

  void adopt(const EpochPtr& epoch);
  /// Makes a call with a random tag, size and other end.
  void call(bool sending, TimePoint deadline);
  /// What is in flight on that link is lost, as is all that follows in this epoch.
  void reset_link(MailboxPeer& other);
  void die(bool aborts);

  [[nodiscard]] bool joined() const { return epoch_ != nullptr; }
  [[nodiscard]] bool busy() const { return mailbox_.busy(); }

  const PeerId id;
  Pipe verdicts;

 private:
  /// One direction of a link.
  struct Wire {
    Pipe pipe{.is_link = true};
    bool cut = false;
  };

  void send(int rank, const FrameHeader& header) override;
  void start_transfer(Job job) override;
  void release_transfer(std::uint64_t key) override { jobs_.erase(key); }

  void transmit(int rank, std::function<void(MailboxPeer&)> arrive);
  void receive_in(std::uint64_t epoch, Task arrive);
  void on_slice(std::uint64_t key, std::span<const std::byte> bytes);
  /// Runs the task after a moment, if the job is still there.
  void continue_job(std::uint64_t key, std::function<void(const Job&)> task);
  void follow_up();

  MailboxGroup& group_;
  World& world_;
  Mailbox mailbox_{*this};
  Alarm alarm_;
  EpochPtr epoch_;
  int rank_ = 0;
  std::shared_ptr<const View> view_;
  std::map<std::pair<std::uint64_t, PeerId>, Wire> wires_;  // By epoch and receiver.
  std::multimap<std::uint64_t, Task> early_;                // Arrivals for epochs yet to begin.
  std::map<std::uint64_t, Job> jobs_;
  std::map<const void*, const MessageCall*> buffers_;
};

}  // namespace ferrule::simulator
