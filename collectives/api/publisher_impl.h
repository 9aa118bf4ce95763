// A publisher on the application's side. The caller only copies its tensors into a *draft*. A
// thread of its own then *seals* that: it hashes the chunks, finds the patches, and hands the
// snapshot to the reactor. So nothing that a subscriber does can keep a draft from being used
// again.
#pragma once

#include <thread>

#include "collectives/api/follower_impl.h"
#include "collectives/publishing/publication.h"

namespace ferrule::detail {

class PublisherImpl final : public FollowerImpl {
 public:
  static Result<std::unique_ptr<PublisherImpl>> open(const Tensors* tensors,
                                                     const TopicOptions& options);
  ~PublisherImpl() override { abort(); }

  Result<void> publish(const Tensors* tensors, CudaStream stream);
  /// For a feed.
  Result<void> append(const Tensors* tensors, CudaStream stream);
  void give_way_to(const std::shared_ptr<const std::atomic<bool>>& flag);

  void await_hand_over();
  void abort() noexcept;
  [[nodiscard]] std::size_t subscribers() const { return subscribers_; }

 private:
  struct Draft {
    Memory memory;
    std::uint64_t revision = 0;
  };

  using FollowerImpl::FollowerImpl;
  bool take_news(const publishing::FollowerNode& node) override;
  Memory take_draft();
  void seal_drafts();
  void seal(const Draft& draft);
  void release(publishing::SnapshotPtr snapshot, std::uint64_t revision);

  publishing::LayoutPtr layout_;
  std::size_t draft_bytes_ = 0;
  publishing::Publication* publication_ = nullptr;  // The node's.
  publishing::SnapshotPtr newest_;                  // The sealing thread's, or that of `append`.
  std::atomic<std::size_t> subscribers_{0};
  std::thread sealer_;

  // Under the lock. There are at most two drafts: a later `publish` overwrites one that is `next_`.
  std::optional<Draft> sealing_;
  std::optional<Draft> next_;
  std::vector<Memory> spares_;
  bool is_handed_over_ = true;
};

}  // namespace ferrule::detail
