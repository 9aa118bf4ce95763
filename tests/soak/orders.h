// Takes the supervisor's signals on a thread of its own, so that an abort or a reset comes in any
// state.
#pragma once

#include <ferrule/communicator.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/soak/soak.h"

namespace ferrule::soak {

class Orders {
 public:
  /// While this lives, an order to abort reaches that communicator.
  class Target {
   public:
    Target(Orders& orders, Communicator& communicator) : orders_(orders) {
      const std::lock_guard lock(orders_.mutex_);
      orders_.targets_.push_back(&communicator);
    }
    Target(const Target&) = delete;
    Target& operator=(const Target&) = delete;
    ~Target() {
      const std::lock_guard lock(orders_.mutex_);
      orders_.targets_.pop_back();
    }

   private:
    Orders& orders_;
  };

  explicit Orders(std::function<void()> reset_links) : reset_links_(std::move(reset_links)) {
    sigset_t signals;
    ::sigemptyset(&signals);
    for (const int signal : {leave_signal, abort_signal, exit_signal, reset_signal})
      ::sigaddset(&signals, signal);
    ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    thread_ = std::jthread([this, signals] {
      for (int signal = 0; !exit && ::sigwait(&signals, &signal) == 0;) obey(signal);
    });
  }

  std::atomic<bool> leave{false};
  std::atomic<bool> exit{false};

 private:
  void obey(int signal) {
    if (signal == reset_signal) {
      reset_links_();
    } else if (signal == abort_signal) {
      const std::lock_guard lock(mutex_);
      for (Communicator* communicator : targets_) communicator->abort();
    } else {
      exit = signal == exit_signal;
      leave = true;
    }
  }

  std::function<void()> reset_links_;
  std::mutex mutex_;
  std::vector<Communicator*> targets_;
  std::jthread thread_;
};

}  // namespace ferrule::soak
