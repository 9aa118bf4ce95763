// The local processes of a run. Their parent never starts a thread, so it can fork at any time.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/harness/options.h"
#include "bench/harness/posix.h"

namespace ferrule::bench {

/// No child outlives this object or its process. Each wait throws the error of a child that failed.
class Children {
 public:
  explicit Children(const Options& options) : options_(options) {}
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();

  /// Starts a child that is not waited for, and is expected never to end.
  void start_server(const std::string& name, const std::function<void()>& body);
  /// Starts `Options::peers` children, each of which is given its index.
  void start_peers(const std::function<void(int)>& body);

  /// Sends a signal to a peer. It is no longer waited for, and its death is no failure.
  void sacrifice(int index, int signal);

  /// Until the peers have ended. Their own waits have deadlines.
  void wait();

  template <class T>
  T receive(const Pipe<T>& pipe) {
    const auto deadline = std::chrono::steady_clock::now() + options_.timeout;
    while (std::chrono::steady_clock::now() < deadline) {
      if (const auto value = pipe.receive(std::chrono::milliseconds(100))) return *value;
      while (reap(false)) {
      }
    }
    throw std::runtime_error("no word from the peers within --timeout");
  }

 private:
  enum class Role : std::uint8_t { server, peer, victim };

  struct Child {
    pid_t pid;
    std::string name;
    Role role;
  };

  void start(const std::string& name, Role role, const std::function<void()>& body);
  /// Whether a child had ended.
  bool reap(bool block);

  const Options& options_;
  Pipe<Text> errors_;
  std::vector<Child> children_;  ///< Those not yet reaped, so that each pid is still ours.
};

}  // namespace ferrule::bench
