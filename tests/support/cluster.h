// A master and peers as real processes on loopback. The test's own process only starts, signals and
// awaits them. It has no threads, so that forking is safe.
#pragma once

#include <ferrule/ferrule.h>
#include <gtest/gtest.h>
#include <sys/types.h>

#include <array>
#include <atomic>
#include <functional>
#include <map>

#include "engine/net/socket.h"

namespace ferrule::test {

using namespace std::chrono_literals;

inline constexpr CallOptions retry{.on_peer_loss = OnPeerLoss::retry};
inline const MasterOptions with_secret{.secret = "the secret of a test's run"};

#ifdef FERRULE_SANITIZED
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

/// In a child, gives up root's rights. For any other user it does nothing.
void become_nobody();

/// In a child, makes that system call fail with EPERM on all threads, as a sandbox would.
void deny_system_call(long number);

/// Polls, and ends the process as failed if the condition does not come true within a minute.
void eventually(const std::function<bool()>& condition);

/// What this process has of the kernel's.
struct Resources {
  static Resources now();
  bool operator==(const Resources&) const = default;

  std::ptrdiff_t threads;
  std::ptrdiff_t descriptors;
};

/// Counters that all processes of a test share. The test gives them their meaning.
using Flags = std::array<std::atomic<int>, 16>;

/// Checks that `result` is an error of that code whose message has all the words.
template <class T>
testing::AssertionResult fails(const Result<T>& result, ErrorCode code,
                               std::initializer_list<std::string_view> words = {}) {
  if (result) return testing::AssertionFailure() << "it succeeded";
  const Error& error = result.error();
  bool right = error.code == code;
  for (const std::string_view word : words)
    right = right && error.message.find(word) != std::string::npos;
  if (right) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "code " << static_cast<int>(error.code) << ": " << error.message;
}

template <class T>
testing::AssertionResult succeeds(const Result<T>& result) {
  return result ? testing::AssertionSuccess()
                : testing::AssertionFailure() << result.error().message;
}

class Cluster {
 public:
  /// Starts a master on a free port of `host`.
  explicit Cluster(const std::string& host = "127.0.0.1", const MasterOptions& master_options = {});
  /// The peers get the master's secret.
  explicit Cluster(const MasterOptions& master_options) : Cluster("127.0.0.1", master_options) {}
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  /// Waits for the peers, and fails the test if one that was not meant to die did not exit cleanly.
  ~Cluster();

  /// The child's failed expectations, and any exception, fail the test.
  pid_t spawn(const std::function<void()>& body);
  /// A child that runs until the test ends.
  pid_t spawn_service(const std::function<void()>& body);
  /// Peer `i` gets rank `i` and the name "peer-i". The bodies start once all have joined.
  std::vector<pid_t> spawn_group(int peers, const std::function<void(Communicator&)>& body);
  /// For a peer of that number, with `options` as they are now.
  [[nodiscard]] JoinOptions options_for(int index, std::size_t min_peers = 1) const;

  /// Waits for a child's clean exit.
  void await(pid_t child);
  /// Sends SIGKILL, if the child has not done so itself, and waits for its end.
  void kill(pid_t child);
  /// Waits until a child has killed itself.
  void await_death(pid_t child);
  /// Returns once all of the child's threads have stopped.
  static void freeze(pid_t child);

  void start_master(MasterOptions master_options = {});
  void kill_master();
  [[nodiscard]] pid_t master() const { return master_; }

  void await_flag(int flag, int count = 1) const;

  JoinOptions options;
  /// Changes the options of single peers.
  std::function<void(int index, JoinOptions&)> adjust;
  Flags& flags;

 private:
  int reap(pid_t child);

  Descriptor reservation_;
  pid_t master_ = 0;
  std::vector<pid_t> children_;
  std::vector<pid_t> services_;
};

/// All-reduces `rank + 1`, and expects the sum over the ranks.
void expect_working(Communicator& comm);

/// Collective. Admits peers until the group has that size.
void grow_to(Communicator& comm, int size);

/// A free port that other tests keep off, and that our own processes can still listen on.
Descriptor reserve_port(const std::string& host);

/// A listener on a free port of loopback that, unlike the library's, stays open in a forked child.
Descriptor listen_for_children();

/// A blocking connection to `ip:port`.
Descriptor connect_blocking(const std::string& address);

}  // namespace ferrule::test
