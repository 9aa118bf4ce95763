// A communicator's channels, one in each reactor, as the first reactor sees them.
//
// This is the only place where work crosses between reactors. Channel 0 shares the first reactor,
// so it is called at once. Every other channel gets its tasks in order through its reactor's inbox,
// and its news comes back the same way.
#pragma once

#include "collectives/runtime/channel.h"
#include "collectives/runtime/mailbox.h"
#include "engine/loop/reactor.h"

namespace ferrule {

class ChannelSet final : public MailboxIo {
 public:
  /// Each is called in the first reactor. The news of an epoch that has ended is dropped.
  struct Callbacks {
    /// One channel has done its share of that job.
    std::function<void(std::uint64_t key)> on_done;
    std::function<void(const ChannelFault&)> on_fault;
    std::function<void(int rank, const FrameHeader&)> on_control;
    std::function<void(std::span<const LinkSample>, std::uint32_t channel)> on_samples;
    /// An exception has broken a channel other than the first.
    std::function<void()> on_breakdown;
    SendKnock send_knock;
  };

  ChannelSet(std::span<const std::unique_ptr<Reactor>> reactors, Callbacks callbacks);
  ChannelSet(const ChannelSet&) = delete;
  ChannelSet& operator=(const ChannelSet&) = delete;
  /// The reactors' failure handlers, which `open` sets, must have been taken away.
  ~ChannelSet();

  void open(const ChannelOptions& options);
  void begin_epoch(const EpochPtr& epoch, int rank);
  /// As `Channel::end_epoch`. When it returns, the epoch has ended in every channel.
  [[nodiscard]] bool end_epoch(std::uint64_t first_failed, const Epoch* next) noexcept;
  /// As `Channel::break_down`, after an exception in the first reactor.
  void break_down_first() noexcept;

  /// The id of the current epoch, or 0 between epochs.
  [[nodiscard]] EpochId epoch() const { return epoch_; }
  [[nodiscard]] std::uint32_t in_use() const { return in_use_; }

  // For a collective that the first `count` channels share.
  void start(const Job& job, std::uint32_t count);
  void release(std::uint64_t key, std::uint32_t count);
  /// As `LedgerIo::halt`. It waits for every channel.
  std::vector<Range> halt(std::uint64_t key);

  // Votes, probes and messages all use the first channel.
  [[nodiscard]] LinkTable& first_links() { return channels_[0]->links(); }
  void send(int rank, const FrameHeader& header) override { first_links().to(rank).send(header); }
  void start_transfer(Job job) override { channels_[0]->start(std::move(job)); }
  void release_transfer(std::uint64_t key) override { channels_[0]->release(key); }

  /// The terms of the hello name a channel that is in use.
  void accept(Greeting greeting);
  /// For a knock without a ticket, which likewise names a channel and another member.
  void answer(const Knock& knock);
  /// As `Link::check_alive`, for each link.
  void check_links(int patience, Duration interval);

  // From any thread outside the reactors.

  [[nodiscard]] std::vector<Flow> flows() const;
  /// These two are for a peer that is out of its group. The second needs also that the first is
  /// false, and that the copier has stopped.
  [[nodiscard]] bool holds_calls() const;
  void free_memory();

 private:
  void make_channel(std::uint32_t index, const ChannelOptions& options);
  /// Gives the task to that channel, and does not wait for it.
  template <class Function>
  void on_channel(std::uint32_t index, Function&& task);
  /// Runs the task in each channel in turn, and waits for it.
  template <class Function>
  void visit_all(const Function& task) const;
  /// Brings news from that channel to a callback.
  template <class Callback, class... News>
  void tell(std::uint32_t index, EpochId epoch, const Callback& callback, const News&... news);

  std::span<const std::unique_ptr<Reactor>> reactors_;
  Callbacks callbacks_;
  std::vector<std::unique_ptr<Channel>> channels_;
  /// By channel: brings the news of its breakdown to the first reactor without allocating.
  std::vector<std::optional<Reactor::Errand>> alarms_;
  EpochId epoch_ = 0;
  std::uint32_t in_use_ = 1;
};

}  // namespace ferrule
