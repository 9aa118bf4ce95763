// An operation in flight, and what it reports when it ends.
#pragma once

#include <ferrule/buffer.h>
#include <ferrule/result.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace ferrule {

class Communicator;

namespace detail {
class CommunicatorImpl;
class Operation;
struct Internals;
}  // namespace detail

struct Peer {
  std::uint64_t id = 0;  ///< Drawn at `join`, so a peer that joins again has a new one.
  std::string name;
  std::string site;
};

/// The members of a group, in rank order.
using Members = std::shared_ptr<const std::vector<Peer>>;

/// Elements of a result that have the same contributors.
struct ReducedRange {
  std::size_t offset = 0;
  std::size_t count = 0;
  Members contributors;  ///< An average is divided by their number.
};

struct Report {
  Members contributors;              ///< Whose inputs are in all of the result.
  std::uint64_t epoch = 0;           ///< The epoch in which it committed.
  std::uint32_t attempts = 0;        ///< 1, unless it was run again after a failure.
  std::uint64_t bytes_sent = 0;      ///< Payload of the attempt that committed.
  std::uint64_t bytes_received = 0;  ///< Likewise.
  int source = -1;                   ///< For `receive`, the sender's rank.
  std::size_t waiting = 0;           ///< For `count_waiting`, the peers that ask to be admitted.
  /// With `OnPeerLoss::resume`, they cover the result in order. A range that was finished before a
  /// peer was lost has that peer's input too. Other calls have none.
  std::vector<ReducedRange> ranges{};

  [[nodiscard]] std::size_t peers() const { return contributors->size(); }
};

/// Dropping it waits for the operation, so that borrowed memory is never left in use. It may
/// outlive its communicator.
class [[nodiscard]] Pending {
 public:
  Pending(Pending&& other) noexcept = default;
  Pending& operator=(Pending&& other) noexcept;
  ~Pending();

  /// Whether `wait` would return without waiting for a peer.
  [[nodiscard]] bool ready() const;
  /// Blocks until the outcome is known, or for `timeout`. The operation goes on either way.
  [[nodiscard]] bool ready_within(std::chrono::milliseconds timeout) const;

  /// Blocks until the outcome is known, and ends the borrows. If the members changed, the
  /// communicator's `rank()` and `size()` follow here and nowhere else. All copies to a device have
  /// ended by then, so work that is queued afterwards, on any stream, sees them.
  Result<Report> wait() &&;

 private:
  friend Communicator;
  friend detail::CommunicatorImpl;
  friend detail::Internals;
  explicit Pending(std::shared_ptr<detail::Operation> operation);

  std::shared_ptr<detail::Operation> operation_;
};

/// An operation that owns its `Buffer` or `DeviceBuffer`.
template <class Owned>
class [[nodiscard]] PendingBuffer {
 public:
  struct [[nodiscard]] Outcome {
    Owned buffer;  ///< It comes back after a failure too.
    Result<Report> report;
  };

  [[nodiscard]] bool ready() const { return pending_.ready(); }
  [[nodiscard]] bool ready_within(std::chrono::milliseconds timeout) const {
    return pending_.ready_within(timeout);
  }

  Outcome wait() && {
    Result<Report> report = std::move(pending_).wait();
    return {std::move(buffer_), std::move(report)};
  }

 private:
  friend Communicator;
  PendingBuffer(Owned buffer, Pending pending)
      : buffer_(std::move(buffer)), pending_(std::move(pending)) {}

  Owned buffer_;
  Pending pending_;
};

}  // namespace ferrule
