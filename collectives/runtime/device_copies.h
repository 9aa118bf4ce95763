// Gives one channel's copies to the copier's thread, and brings the news of them back to the
// reactor.
//
// That news may arrive after its epoch has ended, when the token in it means something else. So an
// epoch that used the copier ends with a fence. The copier answers in order, which makes all news
// before the fence stale, and all news after it current.
#pragma once

#include <functional>
#include <optional>

#include "cuda/lease.h"

namespace ferrule {

class DeviceCopies {
 public:
  /// Each is called from the reactor. The first two come only for the current epoch.
  struct Callbacks {
    std::function<void(std::uint64_t token)> on_copied;
    std::function<void(std::uint64_t key)> on_stream_ready;
    /// The copies of the oldest fenced epoch have ended.
    std::function<void()> on_fence;
  };

  DeviceCopies(Reactor& reactor, Callbacks callbacks)
      : reactor_(reactor), callbacks_(std::move(callbacks)) {}

  // As `ExecutorIo`. A job awaits its stream before it copies.
  void await_stream(cuda::Lease& lease, std::uint64_t key);
  void copy(cuda::Lease& lease, const cuda::Copy& copy, std::optional<std::uint64_t> token);

  [[nodiscard]] bool needs_fence() const { return copier_ != nullptr; }
  /// Sets a fence behind all copies so far, if this epoch needs one.
  void end_epoch();

 private:
  /// A task for the copier's thread that brings `argument` to that callback, unless it is stale.
  template <auto callback>
  Task news(std::uint64_t argument);

  Reactor& reactor_;
  Callbacks callbacks_;
  cuda::Copier* copier_ = nullptr;  // Set once this epoch has used it.
  std::size_t open_fences_ = 0;
};

}  // namespace ferrule
