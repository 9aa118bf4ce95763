// Carries out what the ledger decides: turns a collective call into a job, shares the job out among
// the channels, and knows when all of them have done their part. It lives in the first reactor.
#pragma once

#include "collectives/protocol/ledger.h"
#include "collectives/runtime/channel_set.h"
#include "collectives/runtime/planner.h"

namespace ferrule {

class CallRunner final : public LedgerIo {
 public:
  CallRunner(Reactor& reactor, ChannelSet& channels);

  /// The channels must have begun that epoch.
  void begin_epoch(std::shared_ptr<const View> view);
  /// Forgets the plans, and the jobs that still wait to start.
  void end_epoch() noexcept;

  /// That of the latest epoch. It stays at the same address.
  [[nodiscard]] const Hierarchy& hierarchy() const { return hierarchy_; }
  /// The call must have been prepared for this epoch.
  void start(CollectiveCall& call);
  /// One channel has done its part. True if it was the last, so that this peer holds the result.
  [[nodiscard]] bool on_part_done(std::uint64_t call) {
    return --progress_[call % call_window].working == 0;
  }

  void release(std::uint64_t call) override {
    channels_.release(call, progress_[call % call_window].channels);
  }
  void send(int rank, const FrameHeader& header) override { channels_.send(rank, header); }
  std::vector<Range> halt(std::uint64_t call) override;

 private:
  /// A call that has started: the channels that it uses, and how many of them are still at work.
  struct Progress {
    std::uint32_t channels = 0;
    std::uint32_t working = 0;
  };

  void start_waiting_jobs();
  void drop_waiting_jobs() noexcept;
  void share_out(const Job& job);

  ChannelSet& channels_;
  std::shared_ptr<const View> view_;
  Hierarchy hierarchy_;
  std::optional<Planner> planner_;
  std::array<Progress, call_window> progress_{};
  /// A call that runs again must wait until the input of its last attempt has been restored. Calls
  /// start in order, so the later ones wait here too.
  Fifo<Job> waiting_jobs_;
  Timer timer_;
};

}  // namespace ferrule
