#include "engine/net/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>
#include <optional>

#include "engine/base/diagnostics.h"
#include "engine/base/environment.h"

namespace ferrule {
namespace {

static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));

Result<std::vector<Address>> look_up(const Endpoint& endpoint, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV | flags;
  addrinfo* list = nullptr;
  const int status =
      ::getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &list);
  if (status != 0) {
    return make_error(ErrorCode::unreachable, "cannot resolve \"{}\": {}", endpoint.host,
                      ::gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, ::freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    addresses.emplace_back(entry->ai_addr, entry->ai_addrlen);
  }
  return addresses;
}

Address make_address(int family, in_addr_t ipv4, const in6_addr& ipv6) {
  if (family == AF_INET) {
    const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(ipv4)}};
    return {reinterpret_cast<const sockaddr*>(&address), sizeof(address)};
  }
  const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = ipv6};
  return {reinterpret_cast<const sockaddr*>(&address), sizeof(address)};
}

bool is_host_character(char character) {
  return std::isalnum(character & 0xff) != 0 ||
         std::string_view(".-_:%").find(character) != std::string_view::npos;
}

}  // namespace

Result<Endpoint> Endpoint::parse(std::string_view text, std::uint16_t default_port) {
  const auto refuse = [&](std::string_view why) {
    return invalid("bad address \"{}\": {}", printable(text.substr(0, 300)), why);
  };
  std::string_view host = trim(text);
  std::optional<std::string_view> port;
  if (host.starts_with('[')) {
    const std::size_t close = host.find(']');
    if (close == std::string_view::npos) return refuse("the closing ] is missing");
    if (close + 1 < host.size()) {
      if (host[close + 1] != ':') return refuse("only :PORT may follow the ]");
      port = host.substr(close + 2);
    }
    host = host.substr(1, close - 1);
  } else if (std::count(host.begin(), host.end(), ':') == 1) {
    port = host.substr(host.find(':') + 1);
    host = host.substr(0, host.find(':'));
  }
  if (host.empty() || host.size() > 253 ||
      !std::all_of(host.begin(), host.end(), is_host_character)) {
    return refuse("expected HOST, HOST:PORT or [IPV6]:PORT");
  }
  Endpoint endpoint{std::string(host), default_port};
  if (port) {
    const char* end = port->data() + port->size();
    const auto parsed = std::from_chars(port->data(), end, endpoint.port);
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      return refuse("the port must be a number from 0 to 65535");
    }
  }
  return endpoint;
}

Result<Endpoint> Endpoint::parse_listening(std::string_view text, std::uint16_t default_port) {
  text = trim(text);
  const bool only_port =
      !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
  return parse(fmt::format("{}{}", only_port ? "127.0.0.1:" : "", text), default_port);
}

std::string Endpoint::text() const {
  if (host.find(':') != std::string::npos) return fmt::format("[{}]:{}", host, port);
  return fmt::format("{}:{}", host, port);
}

Address::Address(const sockaddr* address, socklen_t length) : length_(length) {
  std::memcpy(&storage_, address, length);
  if (family() != AF_INET6) return;
  sockaddr_in6 ipv6{};
  std::memcpy(&ipv6, &storage_, sizeof(ipv6));
  if (!IN6_IS_ADDR_V4MAPPED(&ipv6.sin6_addr)) return;
  const sockaddr_in ipv4{AF_INET, ipv6.sin6_port, {ipv6.sin6_addr.s6_addr32[3]}};
  storage_ = {};
  length_ = sizeof(ipv4);
  std::memcpy(&storage_, &ipv4, sizeof(ipv4));
}

Result<Address> Address::numeric(std::string_view text, std::uint16_t default_port) {
  const auto endpoint = Endpoint::parse(text, default_port);
  if (!endpoint) return endpoint.error();
  const auto addresses = look_up(*endpoint, AI_NUMERICHOST);
  if (!addresses) return invalid("\"{}\" is not an IP address", endpoint->host);
  return addresses->front();
}

Result<std::vector<Address>> Address::resolve(const Endpoint& endpoint) {
  return look_up(endpoint, 0);
}

Result<std::vector<Address>> Address::of_this_host(std::string_view interface) {
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return system_error("cannot list the network interfaces", errno);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, ::freeifaddrs);
  std::vector<Address> addresses;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (!interface.empty() && interface != entry->ifa_name))
      continue;
    const int found = entry->ifa_addr->sa_family;
    if (found != AF_INET && found != AF_INET6) continue;
    const Address address(entry->ifa_addr,
                          found == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    const auto* v6 = reinterpret_cast<const sockaddr_in6*>(address.data());
    if (found != AF_INET6 || !IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr)) addresses.push_back(address);
  }
  return addresses;
}

Result<Address> Address::of_interface(const std::string& name, int family) {
  const auto addresses = of_this_host(name);
  if (!addresses) return addresses.error();
  if (name.empty() || addresses->empty()) {
    return invalid("no network interface \"{}\" with an IP address", printable(name));
  }
  const auto preferred = std::ranges::find(*addresses, family, &Address::family);
  return preferred != addresses->end() ? *preferred : addresses->front();
}

Address Address::wildcard(int family) { return make_address(family, INADDR_ANY, in6addr_any); }

Address Address::loopback(int family) {
  return make_address(family, INADDR_LOOPBACK, in6addr_loopback);
}

Address Address::abstract(std::string_view name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return {reinterpret_cast<const sockaddr*>(&address),
          static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)};
}

std::uint16_t Address::port() const {
  std::uint16_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(&storage_) + offsetof(sockaddr_in, sin_port), 2);
  return ntohs(port);
}

bool Address::is_loopback() const {
  if (family() == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(&storage_)->sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(&storage_)->sin_addr.s_addr) >> 24 ==
         IN_LOOPBACKNET;
}

bool Address::is_wildcard() const {
  if (family() == AF_INET6) {
    return IN6_IS_ADDR_UNSPECIFIED(&reinterpret_cast<const sockaddr_in6*>(&storage_)->sin6_addr);
  }
  return family() == AF_INET &&
         reinterpret_cast<const sockaddr_in*>(&storage_)->sin_addr.s_addr == INADDR_ANY;
}

Address Address::with_port(std::uint16_t port) const {
  Address copy = *this;
  port = htons(port);
  std::memcpy(reinterpret_cast<char*>(&copy.storage_) + offsetof(sockaddr_in, sin_port), &port, 2);
  return copy;
}

std::string Address::text() const {
  char host[NI_MAXHOST] = "";
  if (family() == AF_UNIX) return "a local socket";
  ::getnameinfo(data(), length_, host, sizeof(host), nullptr, 0, NI_NUMERICHOST);
  return Endpoint{host, port()}.text();
}

}  // namespace ferrule
