// A communicator on the application's side of the reactor: checks calls and hands them over, waits
// for them, and keeps the view of the group that the application has seen.
#pragma once

#include <ferrule/communicator.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "collectives/operation.h"
#include "collectives/placement.h"
#include "collectives/state/sync.h"
#include "engine/fork.h"

namespace ferrule {

class Node;
class Reactor;

namespace detail {

/// Shared by its communicator and by every `Pending` that has not been waited for.
class Caller : public std::enable_shared_from_this<Caller> {
 public:
  /// Returns once admitted. `options` have been resolved.
  static Result<std::shared_ptr<Caller>> join(const JoinOptions& options, bool derived);

  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  /// It must be out of the group.
  ~Caller();

  /// With a `refusal` the call only takes its place in the order, and fails.
  std::shared_ptr<CollectiveCall> submit(Request request, const Result<void>& refusal = {});
  Pending transmit(bool sending, const Borrow& data, int rank, std::uint64_t tag,
                   const CallOptions& options);
  Result<Report> wait(Operation& operation);
  /// Every wait on the application's side goes through these, which ask `JoinOptions::interrupt`.
  bool await(const Operation& operation, TimePoint deadline);
  bool await(const Latch& latch, TimePoint deadline = never);
  void close();
  void abort(const std::string& cause = "this peer aborted");
  /// Null for a placement without a device.
  Result<std::shared_ptr<cuda::Lease>> lease_for(const Placement& placement, CudaStream stream);
  /// Aborts, so that the others go on without a peer that cannot reach its own memory. Returns the
  /// error for the call.
  Error drop_out(std::string_view call, const Error& cause);

  [[nodiscard]] std::shared_ptr<const View> view() const;
  [[nodiscard]] const JoinOptions& options() const { return options_; }
  [[nodiscard]] std::stop_token abort_token() const { return aborted_.get_token(); }
  [[nodiscard]] Census census() const;
  [[nodiscard]] Statistics statistics() const;
  [[nodiscard]] std::vector<Flow> flows() const;
  /// Runs the task inside the first reactor, and waits. False in a forked child, which has none.
  bool in_node(const std::function<void(Node&)>& task);

  SyncHistory sync_history;

 private:
  explicit Caller(JoinOptions options);

  /// Whether this is the copy in a forked child.
  [[nodiscard]] bool inherited() const { return birthplace_.is_parent_process(); }
  [[nodiscard]] Result<TimePoint> deadline_for(const CallOptions& options) const;
  Result<void> reach(Operation& operation, CudaStream stream,
                     std::initializer_list<std::pair<Borrow, std::string_view>> buffers);
  void settle_device(Operation& operation);
  template <class Kind>
  void hand_over(const std::shared_ptr<Kind>& operation, std::size_t bytes);
  std::shared_ptr<const View> learn(const EpochPtr& epoch);

  Birthplace birthplace_;
  JoinOptions options_;
  std::stop_source aborted_;
  std::vector<std::unique_ptr<Reactor>> reactors_;
  std::unique_ptr<Node> node_;
  std::unique_ptr<cuda::Copier> copier_;
  mutable std::mutex view_mutex_;
  std::shared_ptr<const View> view_;
};

}  // namespace detail
}  // namespace ferrule
