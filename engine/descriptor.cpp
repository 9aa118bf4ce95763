#include "engine/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace ferrule {
namespace {

struct Sockets {
  std::mutex mutex;
  std::set<int> numbers;
};

Sockets& sockets();

/// The numbers stay taken, since the child may still destroy their owners.
void replace_sockets_in_child() {
  const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (const int number : sockets().numbers) ::dup3(nothing, number, O_CLOEXEC);
  ::close(nothing);
  sockets().mutex.unlock();
}

/// Never destroyed, since a static communicator may be destroyed later.
Sockets& sockets() {
  static auto* const instance = [] {
    ::pthread_atfork([] { sockets().mutex.lock(); }, [] { sockets().mutex.unlock(); },
                     &replace_sockets_in_child);
    return new Sockets();
  }();
  return *instance;
}

}  // namespace

Descriptor Descriptor::closed_on_fork(int number) {
  if (number < 0) return Descriptor();
  const std::lock_guard lock(sockets().mutex);
  sockets().numbers.insert(number);
  return Descriptor(number);
}

int Descriptor::release() {
  const std::lock_guard lock(sockets().mutex);
  sockets().numbers.erase(number_);
  return std::exchange(number_, -1);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(release());
}

}  // namespace ferrule
