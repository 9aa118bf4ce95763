// What a publisher and a subscriber share on the application's side of their reactor.
#pragma once

#include <ferrule/publishing.h>

#include <condition_variable>
#include <mutex>

#include "collectives/api/snapshot_copier.h"
#include "collectives/runtime/follower_node.h"
#include "engine/base/diagnostics.h"
#include "engine/base/fork.h"
#include "engine/loop/reactor.h"

namespace ferrule::detail {

/// The same options as those of a join, with the topic as their group.
Result<JoinOptions> resolve_topic_options(const TopicOptions& options);

/// Runs the body of a public call, and puts the call's name before an error.
template <class Body>
auto as_call(std::string_view call, const Body& body) -> decltype(body()) {
  try {
    auto result = body();
    if (result) return result;
    return make_error(result.error().code, "{}: {}", call, result.error().message);
  } catch (const std::bad_alloc&) {
    return out_of_memory(ErrorCode::system);
  }
}

/// A class that derives from it calls `stop` first in its destructor.
class FollowerImpl {
 public:
  FollowerImpl(const FollowerImpl&) = delete;
  FollowerImpl& operator=(const FollowerImpl&) = delete;
  virtual ~FollowerImpl() = default;

  /// Closes all connections, and ends the reactor and every wait.
  void stop() noexcept;
  /// Whether this is the copy in a forked child, which must be neither used nor destroyed.
  [[nodiscard]] bool inherited() const { return birthplace_.is_in_forked_child(); }

  publishing::Traffic traffic;

 protected:
  explicit FollowerImpl(JoinOptions options) : options_(std::move(options)) {}

  /// Returns once a master has listed it.
  Result<void> start(const publishing::FollowerNode::MakeFollower& make);
  /// Runs the task inside the reactor, unless the follower has stopped, and waits for it.
  void in_node(const std::function<void(publishing::FollowerNode&)>& task);
  /// Inside the reactor and under the lock: copies what callers need of the state machine, and says
  /// whether any of it is new.
  virtual bool take_news(const publishing::FollowerNode& node) = 0;

  /// False at the deadline, after a failure and after an interrupt, unless `is_done`.
  bool await(std::unique_lock<std::mutex>& lock, TimePoint deadline,
             const std::function<bool()>& is_done);
  /// Fails unless the follower works, and the tensors are those of the layout.
  Result<void> check(const Tensors* tensors, const publishing::Layout* layout);
  void fail(Error error) noexcept;

  const JoinOptions options_;
  std::stop_source stopped_;

  std::mutex copying_;  // Guards the copier, and comes before the other lock.
  publishing::SnapshotCopier copier_{stopped_.get_token()};

  std::mutex mutex_;  // Guards what follows, and what `take_news` writes.
  std::condition_variable changed_;
  std::optional<Error> failure_;

 private:
  void on_change();

  bool is_listed_ = false;
  std::once_flag stopping_;
  Birthplace birthplace_;
  std::unique_ptr<Reactor> reactor_;
  std::unique_ptr<publishing::FollowerNode> node_;  // The reactor's.
};

/// For the destructors and moves of the public classes.
template <class Impl>
void drop(std::unique_ptr<Impl> impl) noexcept {
  if (impl && impl->inherited()) std::ignore = impl.release();
}

/// Fails for an object that has been moved from, and in a forked child.
Result<void> check_usable(const FollowerImpl* impl);

}  // namespace ferrule::detail
