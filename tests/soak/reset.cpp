#include "tests/soak/reset.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <vector>

namespace ferrule::soak {
namespace {

/// Standard input and output are inherited, and may be someone else's sockets.
constexpr int first_own_descriptor = 3;

bool is_link(int descriptor, std::uint16_t master_port) {
  sockaddr_in other{};
  socklen_t other_bytes = sizeof(other);
  tcp_info info{};
  socklen_t info_bytes = sizeof(info);
  return descriptor >= first_own_descriptor && (::fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0 &&
         ::getpeername(descriptor, reinterpret_cast<sockaddr*>(&other), &other_bytes) == 0 &&
         other.sin_family == AF_INET && ntohs(other.sin_port) != master_port &&
         ::getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &info_bytes) == 0 &&
         info.tcpi_state == TCP_ESTABLISHED;
}

/// Connecting to no address sends a RST, and leaves ECONNRESET on this end too. It takes no rights.
bool reset(int descriptor, std::uint16_t master_port) {
  // A reactor may close the descriptor and reuse its number at any time, so a copy is checked.
  const int copy = ::fcntl(descriptor, F_DUPFD_CLOEXEC, first_own_descriptor);
  if (copy < 0) return false;
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  const bool done = is_link(copy, master_port) && ::connect(copy, &nowhere, sizeof(nowhere)) == 0;
  ::close(copy);
  return done;
}

}  // namespace

std::size_t reset_links(std::uint16_t master_port, Random& random) {
  std::vector<int> links;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    if (is_link(descriptor, master_port)) links.push_back(descriptor);
  }
  // A bundle absorbs the loss of one stream, so only a reset of all of them breaks its link.
  if (!links.empty() && random.one_in(2)) links = {links[random.below(links.size())]};
  std::size_t count = 0;
  for (const int descriptor : links) count += reset(descriptor, master_port);
  return count;
}

}  // namespace ferrule::soak
