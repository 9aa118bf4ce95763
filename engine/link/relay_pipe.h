// Passes bytes both ways between two connections, for two peers that cannot reach each other.
#pragma once

#include <array>

#include "engine/base/memory.h"
#include "engine/loop/events.h"
#include "engine/net/connection.h"

namespace ferrule {

/// One end's orderly close reaches the other after its last byte. Any other end resets both.
class RelayPipe {
 public:
  RelayPipe(Reactor& reactor, Descriptor one, Descriptor other);

  [[nodiscard]] bool ended() const { return !ends_[0].connection; }

 private:
  struct End {
    End(RelayPipe& pipe, Reactor& reactor, Descriptor opened);

    Connection connection;
    Watch watch;
    std::array<std::byte, 128 * kib> received;
    std::span<const std::byte> unsent;  ///< Of `received`.
  };

  void move();
  /// False once the pipe has ended.
  bool move(End& from, End& to);
  void end(bool orderly);

  std::array<End, 2> ends_;
};

}  // namespace ferrule
