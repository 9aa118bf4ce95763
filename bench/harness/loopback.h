// Plain blocking TCP connections, for the ceilings that Ferrule is measured against.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>

#include "bench/harness/options.h"
#include "bench/harness/posix.h"

namespace ferrule::bench {

struct Connection {
  int sender;
  int receiver;
};

void set_option(int socket, int level, int name, const auto& value) {
  checked(setsockopt(socket, level, name, &value, sizeof value), "setsockopt");
}

// The descriptors stay open until the process ends.
inline Connection connect_loopback(const Options& options) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  checked(bind(listener, generic, length), "bind");
  checked(listen(listener, 1), "listen");
  checked(getsockname(listener, generic, &length), "getsockname");
  const int sender = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  checked(connect(sender, generic, length), "connect");
  const int receiver = checked(accept(listener, nullptr, nullptr), "accept");
  close(listener);

  const timeval timeout{options.timeout.count() / 1000, options.timeout.count() % 1000 * 1000};
  for (const int end : {sender, receiver}) {
    set_option(end, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(end, SOL_SOCKET, SO_SNDTIMEO, timeout);
    set_option(end, SOL_SOCKET, SO_RCVTIMEO, timeout);
    if (options.socket_buffer_bytes > 0) {
      const auto bytes = std::min<std::size_t>(options.socket_buffer_bytes, INT_MAX);
      set_option(end, SOL_SOCKET, SO_SNDBUF, static_cast<int>(bytes));
    }
  }
  return {sender, receiver};
}
}  // namespace ferrule::bench
