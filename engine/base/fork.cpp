#include "engine/base/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace ferrule {

struct Closing {
  std::mutex mutex;
  std::vector<bool> marked;  ///< By descriptor.
};

namespace {

/// How many forks lie between the first process and this one. `getpid` would cost a system call.
std::uint64_t forks = 0;

Closing& closing();

/// The numbers stay taken, since the child may still destroy their owners.
void on_child() {
  ++forks;
  const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  std::vector<bool>& marked = closing().marked;
  for (int descriptor = 0; descriptor < std::ssize(marked); ++descriptor) {
    if (marked[descriptor]) ::dup3(nothing, descriptor, O_CLOEXEC);
  }
  ::close(nothing);
  // The child may close them all, open files of its own under those numbers, and fork again.
  marked.clear();
  closing().mutex.unlock();
}

/// Never destroyed, since a static communicator may be destroyed later.
Closing& closing() {
  static auto* const instance = [] {
    auto* const made = new Closing();
    ::pthread_atfork([] { closing().mutex.lock(); }, [] { closing().mutex.unlock(); }, &on_child);
    return made;
  }();
  return *instance;
}

}  // namespace

Birthplace::Birthplace() : forks_(forks) { closing(); }

bool Birthplace::is_in_forked_child() const { return forks_ != forks; }

ForkBarrier::ForkBarrier() : closing_(closing()) { closing_.mutex.lock(); }

ForkBarrier::~ForkBarrier() { closing_.mutex.unlock(); }

void ForkBarrier::mark(int descriptor, bool marked) {
  if (descriptor >= std::ssize(closing_.marked)) {
    if (!marked) return;
    closing_.marked.resize(descriptor + 1);
  }
  closing_.marked[descriptor] = marked;
}

}  // namespace ferrule
