// The production `Coordinator` in a simulated process, and a peer's line to it. They stand in for
// master/server.cpp and master/control/master_line.cpp.
#pragma once

#include <map>
#include <memory>

#include "master/core/coordinator.h"
#include "tests/simulator/judge.h"

namespace ferrule::simulator {

class MasterProcess;
class Line;

struct Connection {
  Line* line = nullptr;
  MasterProcess* master = nullptr;
  ConnectionId id = 0;
  PeerId peer = 0;
  Pipe up{};
  Pipe down{};
  TimePoint lost_from = never;  ///< What would reach the master after this never does.
  TimePoint heard{};
};

using ConnectionPtr = std::shared_ptr<Connection>;

class MasterProcess final : public Process, CoordinatorIo {
 public:
  MasterProcess(World& world, Judge& judge, Process identity);

  void die(State how);

  // From a line.
  void accept(const ConnectionPtr& connection);
  void receive(Connection& connection, Message message);
  void on_closed(const Connection& connection);

 private:
  void send(ConnectionId connection, const Message& message) override;
  void close(ConnectionId connection) override;
  void advance();
  void advance_soon();

  World& world_;
  Judge& judge_;
  Coordinator coordinator_;
  Alarm alarm_;
  ConnectionId last_connection_ = 0;
  std::map<ConnectionId, ConnectionPtr> connections_;
  std::set<PeerId> presumed_dead_;
  std::vector<EpochPtr> issued_;  // By the step in progress.
  Status status_;
  std::vector<std::pair<ConnectionId, TrialResult>> passed_trials_;  // On a LAN.
};

class Line {
 public:
  struct Callbacks {
    std::function<MasterProcess&()> resolve;
    std::function<void()> on_open;
    std::function<void(const Message&)> on_message;
    std::function<void(const Error&)> on_closed;
  };

  Line(World& world, Process& process, PeerId peer, Callbacks callbacks)
      : process(process), world_(world), peer_(peer), callbacks_(std::move(callbacks)) {}

  void connect();
  void disconnect();
  void send(Message message);
  /// As a middlebox would: it tells this end, and the master's or not. False if nothing is open.
  bool reset(bool both_ends);
  /// To a new connection with the same master. False if nothing is open.
  bool fail_over();

  // From a master.
  void on_hello(const ConnectionPtr& connection);
  void receive(const ConnectionPtr& connection, const Message& message);
  void on_closed(const ConnectionPtr& connection, const char* cause);

  Process& process;

 private:
  void connect(MasterProcess& master);
  void tell_master_of_the_end(const ConnectionPtr& connection);

  World& world_;
  PeerId peer_;
  Callbacks callbacks_;
  ConnectionPtr connection_;
  bool open_ = false;
};

}  // namespace ferrule::simulator
