// With LD_PRELOAD, gives a program the quirk of another host that the variable QUIRK names.
//
//   no_ipv6             The kernel was booted with ipv6.disable=1.
//   no_least_round_trip The kernel leaves tcpi_min_rtt at 0, as gVisor does.
//   starved_resolver    The first thread that resolves a name gets no memory afterwards.
#include <dlfcn.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <string_view>

namespace {

thread_local bool starved = false;

bool has_quirk(std::string_view name) {
  const char* quirk = std::getenv("QUIRK");
  return quirk != nullptr && quirk == name;
}

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

int socket(int family, int type, int protocol) noexcept {
  if (family == AF_INET6 && has_quirk("no_ipv6")) {
    errno = EAFNOSUPPORT;
    return -1;
  }
  return original<decltype(socket)>("socket")(family, type, protocol);
}

int getsockopt(int socket, int level, int option, void* value, socklen_t* length) noexcept {
  const int result =
      original<decltype(getsockopt)>("getsockopt")(socket, level, option, value, length);
  if (level == IPPROTO_TCP && option == TCP_INFO && has_quirk("no_least_round_trip")) {
    static_cast<tcp_info*>(value)->tcpi_min_rtt = 0;
  }
  return result;
}

int getaddrinfo(const char* host, const char* port, const addrinfo* hints, addrinfo** list) {
  static std::atomic_flag spent;
  const bool is_name = hints != nullptr && (hints->ai_flags & AI_NUMERICHOST) == 0;
  if (is_name && has_quirk("starved_resolver") && !spent.test_and_set()) starved = true;
  return original<decltype(getaddrinfo)>("getaddrinfo")(host, port, hints, list);
}

void* operator new(std::size_t bytes) {
  void* memory = starved ? nullptr : std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
