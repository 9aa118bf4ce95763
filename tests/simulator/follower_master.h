// The production `Directory` as a process, and the lines to it. Every message passes the codec.
#pragma once

#include <deque>

#include "master/core/directory.h"
#include "tests/simulator/world.h"

namespace ferrule::simulator {

class FollowerMaster final : Process, CoordinatorIo {
 public:
  struct Client {
    Process* process = nullptr;
    std::function<void(ConnectionId)> on_open;
    std::function<void(ConnectionId, const Message&)> on_message;
    std::function<void(ConnectionId)> on_closed;
  };

  explicit FollowerMaster(World& world);

  // For a client, which must outlive its lines.
  ConnectionId dial(const Client& client);
  void say(ConnectionId line, const Message& message);
  void hang_up(ConnectionId line);

  /// It forgets everything. If it vanishes, its clients are not told.
  void restart(State how, Duration downtime);
  void reset_any_line();

 private:
  struct Line {
    const Client* client = nullptr;
    bool is_open = false;
    Pipe up{};
    Pipe down{};
  };

  void send(ConnectionId connection, const Message& message) override;
  void close(ConnectionId connection) override;
  void to_master(ConnectionId line, Task task);
  void to_client(ConnectionId line, Task task);
  void forget(ConnectionId line);

  World& world_;
  std::optional<Directory> directory_;
  TimePoint down_until_{};
  std::deque<Line> lines_;
  Alarm alarm_;
};

}  // namespace ferrule::simulator
