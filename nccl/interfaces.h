// Which of this host's addresses the other ranks are to dial.
#pragma once

#include <optional>
#include <string>

namespace ferrule::nccl {

struct Interface {
  std::string name;
  std::string host;  ///< An IP address, in brackets if it is IPv6, so that a port may follow.
};

/// The one that FERRULE_SOCKET_IFNAME or else NCCL_SOCKET_IFNAME selects, if either is set.
std::optional<Interface> named_interface();

/// The one that other hosts are most likely to reach.
Interface best_interface();

/// The address from which this host reaches a `host:port`. It sends nothing there.
std::string host_toward(const std::string& endpoint);

/// The address of the interface with that name, or else the text itself as an address.
std::string host_of(const std::string& interface_or_address);

}  // namespace ferrule::nccl
