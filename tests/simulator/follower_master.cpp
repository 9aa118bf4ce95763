#include "tests/simulator/follower_master.h"

#include "master/control/codec.h"

namespace ferrule::simulator {
namespace {

Message after_codec(const Message& message) {
  const std::string bytes = encode(message);
  Result<Message> decoded = decode(message.index(), std::as_bytes(std::span(bytes)));
  if (!decoded) throw Violation("codec: " + decoded.error().message);
  return std::move(*decoded);
}

}  // namespace

FollowerMaster::FollowerMaster(World& world)
    : Process{"master"},
      world_(world),
      alarm_(world, *this, [this] { alarm_.fire_by(directory_->advance(world_.now())); }) {
  restart(State::killed, {});
}

void FollowerMaster::to_master(ConnectionId line, Task task) {
  Line& used = lines_[line - 1];
  world_.at(world_.arrival(*used.client->process, *this, used.up), this, std::move(task));
}

void FollowerMaster::to_client(ConnectionId line, Task task) {
  Line& used = lines_[line - 1];
  Process* client = used.client->process;
  world_.at(world_.arrival(*this, *client, used.down), client, std::move(task));
}

ConnectionId FollowerMaster::dial(const Client& client) {
  lines_.push_back({&client});
  const ConnectionId line = lines_.size();
  to_master(line, [this, line, &client] {
    if (world_.now() < down_until_) return close(line);
    lines_[line - 1].is_open = true;
    to_client(line, [line, &client] { client.on_open(line); });
  });
  return line;
}

void FollowerMaster::say(ConnectionId line, const Message& message) {
  to_master(line, [this, line, received = after_codec(message)]() mutable {
    if (lines_[line - 1].is_open) {
      directory_->on_message(line, std::move(received), world_.now());
      alarm_.fire_by(world_.now());
    } else if (world_.now() >= down_until_) {
      close(line);
    }
  });
}

void FollowerMaster::hang_up(ConnectionId line) {
  to_master(line, [this, line] { forget(line); });
}

void FollowerMaster::forget(ConnectionId line) {
  lines_[line - 1].is_open = false;
  directory_->on_closed(line);
  alarm_.fire_by(world_.now());
}

void FollowerMaster::send(ConnectionId connection, const Message& message) {
  if (!lines_[connection - 1].is_open) throw Violation("master: it sends on a closed line");
  to_client(connection, [this, connection, received = after_codec(message)] {
    lines_[connection - 1].client->on_message(connection, received);
  });
}

void FollowerMaster::close(ConnectionId connection) {
  Line& line = lines_[connection - 1];
  line.is_open = false;
  to_client(connection, [&line, connection] { line.client->on_closed(connection); });
}

void FollowerMaster::restart(State how, Duration downtime) {
  for (ConnectionId line = 1; line <= lines_.size(); ++line) {
    if (std::exchange(lines_[line - 1].is_open, false) && how == State::killed) close(line);
  }
  down_until_ = world_.now() + downtime;
  directory_.emplace(static_cast<CoordinatorIo&>(*this), world_.master_relays ? 1 : 0);
}

void FollowerMaster::reset_any_line() {
  std::vector<ConnectionId> open;
  for (ConnectionId line = 1; line <= lines_.size(); ++line) {
    if (lines_[line - 1].is_open) open.push_back(line);
  }
  if (open.empty()) return;
  const ConnectionId line = open[world_.random.below(open.size())];
  world_.count(Counter::follower_fault_line_reset);
  world_.trace(lines_[line - 1].client->process->name, "loses its line");
  close(line);
  forget(line);
}

}  // namespace ferrule::simulator
