#include "engine/net/socket.h"

#include <netinet/in.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

Descriptor open_socket(const Address& address) {
  return Descriptor::closed_on_fork(
      [&] { return ::socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

void enable(const Descriptor& socket, int level, int option, int on = 1) {
  ::setsockopt(socket.get(), level, option, &on, sizeof(on));
}

ucred credentials_behind(const Descriptor& socket) {
  ucred other{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t length = sizeof(other);
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &other, &length);
  return other;
}

}  // namespace

Address listenable(const Address& address) {
  const bool lacks_ipv6 = address.family() == AF_INET6 && address.is_wildcard() &&
                          !open_socket(address) && errno == EAFNOSUPPORT;
  return lacks_ipv6 ? Address::wildcard(AF_INET).with_port(address.port()) : address;
}

Result<Descriptor> listen_on(const Address& address, int spare_ports) {
  for (Address next = listenable(address);; next = next.with_port(next.port() + 1)) {
    Descriptor socket = open_socket(next);
    if (socket) enable(socket, SOL_SOCKET, SO_REUSEADDR);
    // The default is the host's net.ipv6.bindv6only.
    if (socket && next.family() == AF_INET6) enable(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (socket && ::bind(socket.get(), next.data(), next.length()) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    const int cause = errno;
    if (cause != EADDRINUSE || spare_ports-- == 0 || next.port() == UINT16_MAX) {
      return system_error(fmt::format("cannot listen on {}", next.text()), cause);
    }
  }
}

bool has_left_this_host(const Address& address) {
  const Address any_port = address.with_port(0);
  const Descriptor socket = open_socket(any_port);
  return ::bind(socket.get(), any_port.data(), any_port.length()) != 0 && errno == EADDRNOTAVAIL;
}

Result<Descriptor> connect_to(const Address& address) {
  Descriptor socket = open_socket(address);
  // Lets a master restart on a port that one of its peers was given for an outgoing connection.
  if (socket) enable(socket, SOL_SOCKET, SO_REUSEADDR);
  if (!socket ||
      (::connect(socket.get(), address.data(), address.length()) != 0 && errno != EINPROGRESS)) {
    return system_error("connect", errno);
  }
  // Where nobody listens on a local port, the kernel can pick that same port as the source, and TCP
  // then connects the socket to itself.
  if (address.family() != AF_UNIX && local_address(socket).text() == address.text()) {
    reset_connection(socket);
    return system_error("connect", ECONNREFUSED);
  }
  return socket;
}

Result<bool> is_connected(const Descriptor& socket) {
  sockaddr_storage other{};
  socklen_t length = sizeof(other);
  if (::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&other), &length) == 0) return true;
  int cause = 0;
  length = sizeof(cause);
  ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &cause, &length);
  if (cause == 0) return false;
  return Error{ErrorCode::unreachable, std::generic_category().message(cause)};
}

bool is_same_user(const Descriptor& socket) {
  return credentials_behind(socket).uid == ::geteuid();
}

pid_t process_behind(const Descriptor& socket) { return credentials_behind(socket).pid; }

bool send_with_descriptor(const Descriptor& socket, int attached,
                          std::span<const std::byte> bytes) {
  iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  const msghdr message{nullptr, 0, &part, 1, control, sizeof(control), 0};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &attached, sizeof(int));
  return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL) == std::ssize(bytes);
}

ssize_t receive_with_descriptor(const Descriptor& socket, Descriptor& attached,
                                std::span<std::byte> bytes) {
  iovec part{bytes.data(), bytes.size()};
  // Room for exactly one descriptor: the kernel closes any further ones.
  alignas(cmsghdr) char control[CMSG_LEN(sizeof(int))] = {};
  msghdr message{nullptr, 0, &part, 1, control, sizeof(control), 0};
  const ssize_t result = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  if (result < 0) return -errno;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == sizeof(control)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
    attached = Descriptor(number);
  }
  return result;
}

bool has_hung_up(const Descriptor& socket) {
  pollfd end{socket.get(), POLLRDHUP, 0};
  return ::poll(&end, 1, 0) > 0;
}

Address local_address(const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&storage), &length);
  return {reinterpret_cast<const sockaddr*>(&storage), length};
}

void enable_tcp_option(const Descriptor& socket, int option) {
  enable(socket, IPPROTO_TCP, option);
}

void reset_connection(const Descriptor& socket) {
  const sockaddr nowhere{AF_UNSPEC, {}};
  if (::connect(socket.get(), &nowhere, sizeof(nowhere)) == 0) return;
  const linger at_once{1, 0};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
  ::shutdown(socket.get(), SHUT_RDWR);
}

}  // namespace ferrule
