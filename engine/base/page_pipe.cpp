#include "engine/base/page_pipe.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "engine/base/diagnostics.h"
#include "engine/base/slot_pool.h"

namespace ferrule {
namespace {

/// `splice` takes no MSG_NOSIGNAL, and this may be the application's thread. So the signal is
/// blocked for the call, and taken back if the call can have raised it.
ssize_t splice_quietly(const Descriptor& pipe, const Descriptor& socket, std::size_t bytes) {
  sigset_t broken_pipe;
  sigset_t before;
  sigset_t pending;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const bool was_blocked = ::sigismember(&before, SIGPIPE) == 1;
  const bool was_pending =
      was_blocked && ::sigpending(&pending) == 0 && ::sigismember(&pending, SIGPIPE) == 1;
  ssize_t result = ::splice(pipe.get(), nullptr, socket.get(), nullptr, bytes, SPLICE_F_NONBLOCK);
  if (result < 0) result = -errno;
  const timespec at_once{};
  if (std::cmp_less(result, bytes) && !was_pending) ::sigtimedwait(&broken_pipe, nullptr, &at_once);
  if (!was_blocked) ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return result;
}

}  // namespace

bool PagePipe::open() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return false;
  reading_end_ = Descriptor(ends[0]);
  writing_end_ = Descriptor(ends[1]);
  sink_ = Descriptor(::open("/dev/null", O_WRONLY | O_CLOEXEC));
  // A slice that does not begin on a page has one page more, and the size is a power of two.
  return sink_ && ::fcntl(ends[1], F_SETPIPE_SZ, 2 * max_slot_bytes) >= 0;
}

std::optional<ssize_t> PagePipe::lend(const Descriptor& socket, std::span<const std::byte> bytes) {
  const auto give_up = [this] {
    log_debug("{}", system_error("slices are not lent to sockets", errno).message);
    *this = PagePipe();
    works_ = false;
    return std::nullopt;
  };
  if (!works_) return std::nullopt;
  if (!reading_end_ && !open()) return give_up();
  const iovec pages{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const ssize_t piped = ::vmsplice(writing_end_.get(), &pages, 1, SPLICE_F_NONBLOCK);
  // Some memory, such as a driver's, cannot be pinned.
  if (piped < 0 && (errno == EFAULT || errno == ENOMEM)) return std::nullopt;
  if (piped <= 0) return give_up();

  const ssize_t taken = splice_quietly(reading_end_, socket, piped);
  if (taken == -EINVAL || taken == -ENOSYS || taken == -EPERM) {
    errno = static_cast<int>(-taken);
    return give_up();
  }
  const ssize_t left = piped - std::max<ssize_t>(taken, 0);
  if (left > 0 && ::splice(reading_end_.get(), nullptr, sink_.get(), nullptr, left, 0) != left) {
    give_up();
  }
  return taken;
}

}  // namespace ferrule
