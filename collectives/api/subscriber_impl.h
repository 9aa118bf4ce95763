// A subscriber on the application's side. The reactor only ever hands it whole editions, which
// never change, so `update` needs no lock on the download.
#pragma once

#include "collectives/api/feed.h"
#include "collectives/api/follower_impl.h"
#include "collectives/publishing/subscription.h"

namespace ferrule::detail {

class SubscriberImpl final : public FollowerImpl {
 public:
  static Result<std::unique_ptr<SubscriberImpl>> open(const Tensors* tensors,
                                                      const TopicOptions& options,
                                                      bool takes_any_tensors);
  ~SubscriberImpl() override { close(); }

  Result<bool> update(Tensors* tensors, const UpdateOptions& options);
  // For a feed.
  Result<Feeds::View> look(std::chrono::milliseconds timeout);
  Result<void> read(Tensors* tensors, CudaStream stream);

  void close() noexcept;

 private:
  using HoldingPtr = std::shared_ptr<const publishing::Holding>;

  using FollowerImpl::FollowerImpl;
  bool take_news(const publishing::FollowerNode& node) override;
  [[nodiscard]] bool has_new() const { return newest_ && newest_ != taken_.lock(); }
  /// False if none has come in time.
  Result<bool> await_new(std::chrono::milliseconds timeout);

  publishing::LayoutPtr layout_;
  publishing::Subscription* subscription_ = nullptr;  // The node's.

  // Under the lock.
  HoldingPtr newest_;
  std::weak_ptr<const publishing::Holding> taken_;
  HoldingPtr shown_;  // By `look`.
  std::optional<Error> obstacle_;
  bool is_level_ = false;
  bool has_publisher_ = false;
};

}  // namespace ferrule::detail
