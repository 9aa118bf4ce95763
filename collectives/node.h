// A peer, inside its first reactor: joins the state machines (membership, mailbox, surveyor) to the
// master's line, the port, the clock and the lanes.
#pragma once

#include <ferrule/communicator.h>

#include <mutex>

#include "collectives/lane.h"
#include "collectives/mailbox.h"
#include "collectives/planner.h"
#include "collectives/port.h"
#include "collectives/protocol/membership.h"
#include "collectives/ring/surveyor.h"
#include "collectives/telemetry/load_meter.h"
#include "engine/reactor.h"
#include "master/master_line.h"

namespace ferrule {

class Node final : MembershipHost, MailboxHost, SurveyorHost {
 public:
  /// One lane for each reactor. `options` have been resolved.
  Node(std::span<const std::unique_ptr<Reactor>> reactors, const JoinOptions& options,
       const SecretPtr& secret, bool derived);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  void submit(std::shared_ptr<CollectiveCall> call);
  void submit(const std::shared_ptr<Transmission>& transmission);
  void leave();
  /// Leaves at once. The calls in flight fail with `outcome_unknown` and that cause.
  void abort(std::string cause);
  [[nodiscard]] Surveyor& surveyor() { return surveyor_; }
  /// As `Surveyor::probe`, and watches the link meanwhile.
  void probe(PeerId peer, Surveyor::Done done);

  // From any thread outside the reactors.

  [[nodiscard]] std::vector<Flow> flows() const;

  [[nodiscard]] PeerId id() const { return id_; }
  [[nodiscard]] Census census() const;
  /// Set once this peer is out of the group.
  [[nodiscard]] const Latch& out() const { return out_; }

 private:
  /// Runs the task on that lane: at once for the first, and in order for each of the others.
  template <class Function>
  void on_lane(std::uint32_t index, Function&& task);
  void make_lane(std::uint32_t index, const SecretPtr& secret);
  [[nodiscard]] bool busy() const {
    return membership_.busy() || mailbox_.busy() || surveyor_.probing();
  }

  void on_master_open(const Address& local);
  void on_master_message(const Message& message);
  void on_link(Greeting greeting);
  void on_control(int rank, const FrameHeader& header);
  void on_done(EpochId epoch, std::uint64_t key);
  void on_fault(EpochId epoch, const LaneFault& fault);
  void on_samples(EpochId epoch, std::uint32_t lane, std::span<const LinkSample> samples);
  void on_timer();
  void check_links();
  void schedule_link_check();
  void follow_up();

  void start(Call& call) override;
  void release(Call& call) override;
  void send(int rank, const FrameHeader& header) override;
  void connect_master() override { line_.connect(); }
  void disconnect_master() override { line_.disconnect(); }
  void send_master(const Message& message) override;
  void send_survey(const Survey& survey) override;
  void send_probe(int rank, std::size_t bytes) override { lanes_[0]->send_probe(rank, bytes); }
  [[nodiscard]] bool is_detoured(int rank) const override { return lanes_[0]->is_detoured(rank); }
  void end_epoch(std::uint64_t first_failed) override;
  void begin_epoch(const EpochPtr& epoch, int rank) override;
  void on_out(const Error& error) override;
  void start_transfer(Job job) override { lanes_[0]->start(std::move(job)); }
  void release_transfer(std::uint64_t key) override { lanes_[0]->release(key); }

  /// A call that has started: the lanes that it uses, and how many of them are still at work.
  struct Progress {
    std::uint32_t lanes = 0;
    std::uint32_t working = 0;
  };

  std::span<const std::unique_ptr<Reactor>> reactors_;
  JoinOptions options_;
  const PeerId id_;
  Member self_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  MasterLine line_;
  Port port_;
  Membership membership_;
  Mailbox mailbox_;
  Surveyor surveyor_;
  LoadMeter load_meter_;
  Timer timer_;
  Timer link_timer_;
  Timer overdue_timer_;  // Runs while a message that has timed out waits for the epoch to end.
  bool checking_links_ = false;
  bool leaving_ = false;

  EpochId epoch_ = 0;  // 0 between epochs.
  std::uint32_t lanes_in_use_ = 1;
  std::optional<Planner> planner_;
  std::array<Progress, call_window> progress_{};

  mutable std::mutex census_mutex_;
  Census census_;
  Latch out_;
};

}  // namespace ferrule
