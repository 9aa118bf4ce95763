#include "engine/stream/gauge.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>

namespace ferrule {

Gauge read_gauge(const Descriptor& tcp_socket) {
  tcp_info info{};
  // A kernel before 5.4 leaves this one alone.
  info.tcpi_snd_wnd = UINT32_MAX;
  socklen_t length = sizeof(info);
  ::getsockopt(tcp_socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  // gVisor leaves the least round trip at 0. The first that we see, of the handshake, is close to
  // it, whereas the current one would hide every queue.
  if (info.tcpi_min_rtt == 0 && info.tcpi_rtt != 0) {
    std::uint32_t& least_us = tcp_socket.least_round_trip_us_;
    if (least_us == 0 || info.tcpi_rtt < least_us) least_us = info.tcpi_rtt;
    info.tcpi_min_rtt = least_us;
  }
  return {.bytes_sent = info.tcpi_bytes_acked,
          .bytes_received = info.tcpi_bytes_received,
          .backlog_bytes = info.tcpi_notsent_bytes,
          .round_trip = std::chrono::microseconds(info.tcpi_rtt),
          .retransmissions = info.tcpi_total_retrans,
          .least_round_trip = std::chrono::microseconds(std::min(info.tcpi_min_rtt, info.tcpi_rtt)),
          .unread = info.tcpi_snd_wnd < info.tcpi_snd_mss,
          .bytes_per_second = info.tcpi_delivery_rate};
}

}  // namespace ferrule
