// Every socket here is non-blocking and closed on fork and exec.
#pragma once

#include <ferrule/result.h>

#include <span>

#include "engine/base/descriptor.h"
#include "engine/net/address.h"

namespace ferrule {

/// `address`, but `0.0.0.0` in place of `[::]` if the kernel has no IPv6.
Address listenable(const Address& address);

/// Listens on `address`, or on one of the `spare_ports` after it if that is taken. `[::]` serves
/// whichever of IPv4 and IPv6 the host has.
Result<Descriptor> listen_on(const Address& address, int spare_ports = 0);

/// Whether no interface of this host has that IP address any more.
bool has_left_this_host(const Address& address);

/// Returns before a TCP connection stands: a failure shows on the first read or write.
Result<Descriptor> connect_to(const Address& address);

/// Of a socket from `connect_to`: whether its connection stands yet, or why it never will.
Result<bool> is_connected(const Descriptor& socket);

/// Whether the process at the other end of a Unix socket runs as our user.
bool is_same_user(const Descriptor& socket);
/// Likewise its process, or 0 if that is outside our namespace of process ids.
pid_t process_behind(const Descriptor& socket);

/// Over a Unix socket. False unless all the bytes went.
bool send_with_descriptor(const Descriptor& socket, int attached, std::span<const std::byte> bytes);
/// The bytes read, or minus errno. It sets `attached` if a descriptor came with them.
ssize_t receive_with_descriptor(const Descriptor& socket, Descriptor& attached,
                                std::span<std::byte> bytes);

/// Whether the other end has closed its side, though bytes may be left to read.
bool has_hung_up(const Descriptor& socket);

Address local_address(const Descriptor& socket);

/// Turns on an option of level `IPPROTO_TCP`.
void enable_tcp_option(const Descriptor& socket, int option);

/// Resets a TCP connection now and drops what it has queued, also if a forked child or an io_uring
/// request still holds the socket.
void reset_connection(const Descriptor& socket);

}  // namespace ferrule
