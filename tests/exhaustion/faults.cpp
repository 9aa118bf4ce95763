// The linker's --wrap sends the library's system calls here. CMakeLists.txt lists them.
#include "tests/exhaustion/faults.h"

#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

struct io_uring;

namespace ferrule::test {
namespace {

std::atomic<Shortage> current{};
std::atomic<std::size_t> first_step{0};  // 0 while there is no shortage.
std::atomic<std::size_t> steps{0};

bool is_due(Shortage once, Shortage for_good) {
  const std::size_t first = first_step;
  if (first == 0 || (current != once && current != for_good)) return false;
  const std::size_t step = ++steps;
  return step == first || (step > first && current == for_good && once != for_good);
}

bool refuses(int cause) {
  const Shortage for_good = cause == EMFILE ? Shortage::all_descriptors : Shortage::one_system_call;
  if (!is_due(Shortage::one_system_call, for_good)) return false;
  errno = cause;
  return true;
}

void* allocate(std::size_t bytes) {
  return is_due(Shortage::one_allocation, Shortage::all_allocations) ? nullptr : std::malloc(bytes);
}

}  // namespace

void begin_shortage(Shortage shortage, std::size_t step) {
  current = shortage;
  steps = 0;
  first_step = step;
}

bool end_shortage() { return steps >= first_step.exchange(0); }

std::size_t steps_taken() { return steps; }

}  // namespace ferrule::test

// Not inlined, or GCC would see `free` meet `new` and warn.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (void* data = ferrule::test::allocate(bytes)) return data;
  throw std::bad_alloc();
}
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return ferrule::test::allocate(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t) noexcept { std::free(data); }

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FERRULE_REFUSE(type, name, cause, failure, parameters, arguments)     \
  extern "C" type __real_##name parameters;                                   \
  extern "C" type __wrap_##name parameters {                                  \
    return ferrule::test::refuses(cause) ? failure : __real_##name arguments; \
  }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
FERRULE_REFUSE(int, socket, EMFILE, -1, (int a, int b, int c), (a, b, c))
FERRULE_REFUSE(int, accept4, EMFILE, -1, (int a, sockaddr* b, socklen_t* c, int d), (a, b, c, d))
FERRULE_REFUSE(int, eventfd, EMFILE, -1, (unsigned a, int b), (a, b))
FERRULE_REFUSE(int, epoll_create1, EMFILE, -1, (int a), (a))
FERRULE_REFUSE(int, memfd_create, EMFILE, -1, (const char* a, unsigned b), (a, b))
FERRULE_REFUSE(int, io_uring_queue_init, EMFILE, -EMFILE, (unsigned a, io_uring* b, unsigned c), (a, b, c))
FERRULE_REFUSE(int, bind, ENOMEM, -1, (int a, const sockaddr* b, socklen_t c), (a, b, c))
FERRULE_REFUSE(int, listen, ENOMEM, -1, (int a, int b), (a, b))
FERRULE_REFUSE(int, connect, ENOBUFS, -1, (int a, const sockaddr* b, socklen_t c), (a, b, c))
FERRULE_REFUSE(int, ftruncate, ENOMEM, -1, (int a, off_t b), (a, b))
FERRULE_REFUSE(void*, mmap, ENOMEM, MAP_FAILED, (void* a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f))
FERRULE_REFUSE(ssize_t, send, ENOBUFS, -1, (int a, const void* b, size_t c, int d), (a, b, c, d))
FERRULE_REFUSE(ssize_t, sendmsg, ENOBUFS, -1, (int a, const msghdr* b, int c), (a, b, c))
FERRULE_REFUSE(ssize_t, recv, ENOMEM, -1, (int a, void* b, size_t c, int d), (a, b, c, d))
FERRULE_REFUSE(ssize_t, recvmsg, ENOMEM, -1, (int a, msghdr* b, int c), (a, b, c))
// clang-format on

extern "C" int __real_epoll_ctl(int epoll, int operation, int descriptor, epoll_event* event);
extern "C" int __wrap_epoll_ctl(int epoll, int operation, int descriptor, epoll_event* event) {
  // Taking a descriptor out needs no memory.
  if (operation == EPOLL_CTL_ADD && ferrule::test::refuses(ENOSPC)) return -1;
  return __real_epoll_ctl(epoll, operation, descriptor, event);
}
