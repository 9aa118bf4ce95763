// A peer, inside its first reactor: joins the state machines (membership, mailbox, surveyor) to the
// master's line, the port, the clock and the channels.
#pragma once

#include <ferrule/communicator.h>

#include <mutex>

#include "collectives/protocol/membership.h"
#include "collectives/ring/surveyor.h"
#include "collectives/runtime/channel.h"
#include "collectives/runtime/link_checks.h"
#include "collectives/runtime/mailbox.h"
#include "collectives/runtime/peer_listener.h"
#include "collectives/runtime/planner.h"
#include "collectives/telemetry/load_meter.h"
#include "engine/loop/reactor.h"
#include "master/control/master_line.h"

namespace ferrule {

class LocalPeer final : MembershipIo, MailboxIo, SurveyorIo {
 public:
  /// `options` have been resolved.
  LocalPeer(std::span<const std::unique_ptr<Reactor>> reactors, const JoinOptions& options,
            const SecretPtr& secret, bool derived);
  LocalPeer(const LocalPeer&) = delete;
  LocalPeer& operator=(const LocalPeer&) = delete;
  /// The reactors' failure handlers, which `join` sets, must have been taken away.
  ~LocalPeer();

  /// Makes a channel for each reactor, and asks to be admitted.
  void join();
  void submit(std::shared_ptr<CollectiveCall> call);
  void submit(const std::shared_ptr<Transmission>& transmission);
  /// Brings the deadline of an unfinished message forward to now.
  void expire(const detail::Operation& operation);
  void leave();
  /// Leaves at once. The calls in flight fail with `outcome_unknown` and that cause.
  void abort(std::string_view cause);
  [[nodiscard]] Reactor& reactor() const { return *reactors_[0]; }
  [[nodiscard]] Surveyor& surveyor() { return surveyor_; }
  /// As `Surveyor::probe`, and watches the link meanwhile.
  void probe(PeerId peer, Surveyor::Done done);

  // From any thread outside the reactors.

  [[nodiscard]] std::vector<Flow> flows() const;

  [[nodiscard]] PeerId id() const { return id_; }
  [[nodiscard]] Census census() const;
  /// That of the current epoch, which may be ahead of what the caller has seen.
  [[nodiscard]] std::uint64_t roster() const { return roster_; }
  /// Set before the calls in flight fail for that reason.
  [[nodiscard]] bool lacked_verdict() const { return lacked_verdict_; }
  /// Set once this peer is out of the group.
  [[nodiscard]] const Latch& out() const { return out_; }
  /// These two need `out`. The second needs also that the first is false, and the copier stopped.
  [[nodiscard]] bool holds_calls() const;
  void free_memory();

 private:
  /// Runs the task on that channel: at once for the first, and in order for each of the others.
  template <class Function>
  void on_channel(std::uint32_t index, Function&& task);
  void make_channel(std::uint32_t index);
  [[nodiscard]] bool end_channels(std::uint64_t first_failed) noexcept;
  void collapse(const char* cause) noexcept;
  [[nodiscard]] Error collapse_error() const noexcept;
  /// False if the peer has collapsed, and the operation has failed.
  bool enlist(const std::shared_ptr<detail::Operation>& operation);
  void start_held_jobs();
  void start_channels(const Job& job);
  [[nodiscard]] bool busy() const {
    return membership_.busy() || mailbox_.busy() || surveyor_.probing();
  }

  void on_master_open(const Address& local);
  void on_master_message(const Message& message);
  void on_link(Greeting greeting);
  void on_control(int rank, const FrameHeader& header);
  void on_done(EpochId epoch, std::uint64_t key);
  void on_fault(EpochId epoch, const ChannelFault& fault);
  void on_samples(EpochId epoch, std::uint32_t channel, std::span<const LinkSample> samples);
  void on_timer();
  void check_links();
  void schedule_link_check();
  void follow_up();

  void start(Call& call) override;
  void release(std::uint64_t call) override;
  void send(int rank, const FrameHeader& header) override;
  void connect_master() override { line_.connect(); }
  void disconnect_master() override { line_.disconnect(); }
  void send_master(const Message& message) override;
  void send_survey(const Survey& survey) override;
  void send_probe(int rank, std::size_t bytes) override { channels_[0]->send_probe(rank, bytes); }
  [[nodiscard]] bool is_relayed(int rank) const override { return channels_[0]->is_relayed(rank); }
  void end_epoch(std::uint64_t first_failed) override;
  void begin_epoch(const EpochPtr& epoch, int rank) override;
  void on_out(const Error& error) override;
  void start_transfer(Job job) override { channels_[0]->start(std::move(job)); }
  void release_transfer(std::uint64_t key) override { channels_[0]->release(key); }

  /// A call that has started: the channels that it uses, and how many of them are still at work.
  struct Progress {
    std::uint32_t channels = 0;
    std::uint32_t working = 0;
  };

  std::span<const std::unique_ptr<Reactor>> reactors_;
  JoinOptions options_;
  SecretPtr secret_;
  const PeerId id_;
  Member self_;
  std::vector<std::unique_ptr<Channel>> channels_;
  /// By channel: brings the news of its breakdown to the first reactor.
  std::vector<std::optional<Reactor::Errand>> alarms_;
  MasterLine line_;
  Address master_address_;
  LinkChecks checks_;
  PeerListener listener_;
  Membership membership_;
  Mailbox mailbox_;
  Surveyor surveyor_;
  LoadMeter load_meter_;
  Timer timer_;
  Timer link_timer_;
  Timer overdue_timer_;  // Runs while a message that has timed out waits for the epoch to end.
  Timer held_timer_;
  bool checking_links_ = false;
  bool leaving_ = false;

  detail::Operation* unfinished_ = nullptr;
  /// Set once an exception has left the state machines half changed. They are not used again.
  std::optional<Error> collapsed_;

  EpochId epoch_ = 0;   // 0 between epochs.
  EpochPtr addresses_;  // The latest epoch, as `as_seen_from_here` gives it.
  std::shared_ptr<const View> view_;
  std::atomic<std::uint64_t> roster_{0};
  std::atomic<bool> lacked_verdict_{false};
  /// Calls start in order, and not before their last attempt has been undone.
  Fifo<Job> held_jobs_;
  std::uint32_t channels_in_use_ = 1;
  std::optional<Planner> planner_;
  std::array<Progress, call_window> progress_{};

  mutable std::mutex census_mutex_;
  Census census_;
  Latch out_;
};

}  // namespace ferrule
