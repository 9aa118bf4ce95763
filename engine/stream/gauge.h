// What the kernel and a stream know of the stream's progress.
#pragma once

#include <ferrule/flow.h>

#include "engine/net/socket.h"

namespace ferrule {

struct Gauge {
  std::uint32_t stream = 0;
  Path path = Path::primary;
  std::uint64_t bytes_sent = 0;  ///< As in `FlowSample`, like the next four.
  std::uint64_t bytes_received = 0;
  std::uint64_t backlog_bytes = 0;
  std::chrono::microseconds round_trip{};
  std::uint32_t retransmissions = 0;
  std::chrono::microseconds least_round_trip{};
  bool unread = false;                 ///< The other end takes nothing more until it has read.
  std::uint64_t bytes_per_second = 0;  ///< At which the path has lately delivered.
};

Gauge read_gauge(const Descriptor& tcp_socket);

}  // namespace ferrule
