// The production `Membership` and `Ledger` in a simulated process, joined to the line, the links,
// the data plane and the clock as collectives/runtime/local_peer.cpp joins them.
#pragma once

#include "collectives/protocol/membership.h"
#include "tests/simulator/control_plane.h"
#include "tests/simulator/data_plane.h"
#include "tests/simulator/trainer.h"

namespace ferrule::simulator {

struct PeerOptions {
  std::string group;
  std::uint64_t min_peers = 1;
  Program program;
  std::function<MasterProcess&()> resolve_master;
  std::uint64_t machine = 0;
  bool in_container = false;  ///< Otherwise it shares its `Member::host` with its machine.
};

class PeerProcess final : public Process, LedgerIo, MembershipIo, TrainerIo {
 public:
  PeerProcess(World& world, Judge& judge, Fabric& fabric, std::size_t host, PeerOptions options);

  void die(State how);
  void leave();
  /// False if its line is not open.
  bool change_address();
  void abort() override;
  /// Whether it has died, or is out of its group for another reason.
  [[nodiscard]] bool gone() const { return !running() || membership_.out(); }

  Dossier& dossier;
  Line line;
  Links links;
  Trainer trainer;

 private:
  void follow_up();
  void schedule_link_check();
  void check_links();
  void on_inquiry(const Inquiry& inquiry);
  void on_trial(const TrialDial& trial);
  void on_frame(int rank, const FrameHeader& header, std::uint64_t payload);
  /// Runs the task soon, unless the epoch has ended by then.
  template <class Function>
  void report(Duration delay, Function task);
  void start(ModelCall& call);
  void forge_votes(const ModelCall& call);

  void submit(const std::shared_ptr<ModelCall>& call) override;

  void release(std::uint64_t call) override { data_.release(call); }
  std::vector<Range> halt(std::uint64_t call) override { return data_.halt(call); }
  void send(int rank, const FrameHeader& header) override { links.send(rank, header); }
  void connect_master() override { line.connect(); }
  void disconnect_master() override { line.disconnect(); }
  void send_master(const Message& message) override;
  void end_epoch(std::uint64_t first_failed, const Epoch* next) override;
  void begin_epoch(const EpochPtr& epoch, int rank) override;
  void on_out(const Error& error) override;

  World& world_;
  Judge& judge_;
  Member self_;
  DataPlane data_;
  Ledger ledger_{*this};
  Membership membership_;
  Alarm alarm_;
  Alarm link_alarm_;
  EpochPtr epoch_;  // Null between epochs.
  int rank_ = 0;
};

}  // namespace ferrule::simulator
