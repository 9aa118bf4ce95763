#include "engine/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace ferrule {
namespace {

/// How many forks lie between the first process and this one. `getpid` would cost a system call.
std::uint64_t forks = 0;

struct Closing {
  std::mutex mutex;
  std::set<int> descriptors;
};

Closing& closing();

/// The numbers stay taken, since the child may still destroy their owners.
void on_child() {
  ++forks;
  const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (const int descriptor : closing().descriptors) ::dup3(nothing, descriptor, O_CLOEXEC);
  ::close(nothing);
  closing().mutex.unlock();
}

/// Never destroyed, since a static communicator may be destroyed later.
Closing& closing() {
  static auto* const instance = [] {
    ::pthread_atfork([] { closing().mutex.lock(); }, [] { closing().mutex.unlock(); }, &on_child);
    return new Closing();
  }();
  return *instance;
}

}  // namespace

Birthplace::Birthplace() : forks_(forks) { closing(); }

bool Birthplace::is_parent_process() const { return forks_ != forks; }

void close_on_fork(int descriptor) {
  const std::lock_guard lock(closing().mutex);
  closing().descriptors.insert(descriptor);
}

void keep_on_fork(int descriptor) {
  const std::lock_guard lock(closing().mutex);
  closing().descriptors.erase(descriptor);
}

}  // namespace ferrule
