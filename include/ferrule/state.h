// State that all members keep identical, such as a model and its optimiser. See docs/state.md.
#pragma once

#include <ferrule/buffer.h>
#include <ferrule/options.h>
#include <ferrule/pending.h>
#include <ferrule/result.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace ferrule {

namespace detail {
class Tensors;
struct Feeds;
}  // namespace detail

struct Tensor {
  std::string name;  ///< Up to 1,024 bytes, without control characters.
  BorrowMut data;
  /// Members may differ in it, so it is never compared. A joiner receives one member's copy.
  bool may_differ = false;
};

/// Names your memory; it does not copy it. The memory is read and written only during `sync`.
class SharedState {
 public:
  /// The order of the tensors does not matter. No two may share a name or any memory.
  static Result<SharedState> create(std::vector<Tensor> tensors, std::uint64_t revision = 0);

  SharedState(SharedState&& other) noexcept;
  SharedState& operator=(SharedState&& other) noexcept;
  ~SharedState();

  /// Raise it whenever the state advances, as with each step. `sync` sets it to the winner's.
  [[nodiscard]] std::uint64_t revision() const;
  void set_revision(std::uint64_t revision);

  /// False after a download that could not finish, which leaves a mixture of two states. It is then
  /// never elected, in any group, until a `sync` repairs it. After loading a checkpoint into the
  /// memory, create a new `SharedState`.
  [[nodiscard]] bool valid() const;

 private:
  friend class Communicator;
  friend class Publisher;
  friend class Subscriber;
  friend detail::Feeds;
  explicit SharedState(std::unique_ptr<detail::Tensors> tensors);

  std::unique_ptr<detail::Tensors> tensors_;
};

enum class SyncStrategy : std::uint8_t {
  popular,       ///< Stand for election, and take the winner.
  receive_only,  ///< Never win, and never send.
  send_only,     ///< Never be overwritten: losing is an error. A joiner ranks with the members.
};

/// `done_bytes` is what this peer has received in this sync. `total_bytes` adds the most that may
/// still be missing, so the two are equal only once the download has succeeded.
using SyncProgress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

/// Peers may differ in these.
struct SyncOptions {
  SyncStrategy strategy = SyncStrategy::popular;
  /// Limits the wait for the other members, and then the downloads, for which the shortest of all
  /// counts. Empty takes `JoinOptions::call_timeout`.
  std::optional<std::chrono::milliseconds> timeout{};
  /// Tensors on a device are read behind the work that is queued on this stream.
  CudaStream stream = nullptr;
  /// Called on the caller's thread when a download of this peer starts and ends, and every 16 MiB
  /// or 100 ms while data arrives. It must not use the communicator, the state or its tensors. If
  /// it throws, the sync runs to its end without it, and then `sync` throws that exception.
  SyncProgress progress{};
};

struct SyncReport {
  Members members;  ///< Those who now hold the state.
  std::uint64_t revision = 0;
  /// Set if a newer revision than that was in the run, and was lost with the peers that held it.
  std::optional<std::uint64_t> lost_revision{};
  /// The sum of the 128-bit hash's halves, for logs. It leaves out the tensors that may differ.
  std::uint64_t hash = 0;
  std::vector<std::string> diverged{};  ///< The tensors of this peer that were overwritten.
  std::uint64_t bytes_sent = 0;         ///< Of tensors, by this peer.
  std::uint64_t bytes_received = 0;     ///< Likewise.
  std::chrono::nanoseconds duration{};  ///< How long this peer was held up.
};

}  // namespace ferrule
