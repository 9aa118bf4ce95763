#include "engine/thread.h"

#include <pthread.h>

#include <csignal>

#include "engine/diagnostics.h"

namespace ferrule {

Result<std::thread> start_thread(std::function<void()> task) {
  sigset_t all;
  sigset_t previous;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &previous);
  Result<std::thread> thread;
  try {
    thread = std::thread(std::move(task));
  } catch (const std::system_error& error) {
    thread = system_error("cannot start a thread", error.code().value());
  }
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return thread;
}

}  // namespace ferrule
