// One reactor's share of a communicator: its slots and, for the current epoch, its links and its
// executor. Lives inside that reactor.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "collectives/runtime/executors.h"
#include "collectives/telemetry/flow_sampler.h"
#include "engine/link/link.h"
#include "master/control/messages.h"

namespace ferrule {

namespace cuda {
class Copier;
}

struct ChannelFault {
  enum class Kind : std::uint8_t { link, mismatch, memory };

  Kind kind;
  std::uint64_t subject;  ///< A rank, or a call.
  std::string detail;
};

struct ChannelOptions {
  ZeroCopy zero_copy = ZeroCopy::automatic;
  SecretPtr secret;
  Duration trim_interval{};  ///< Pooled memory that goes unused for this long is freed.
};

class Channel final : LinkHandler, ExecutorIo {
 public:
  /// Each is called from the reactor, and only the last from within a call to the channel.
  struct Callbacks {
    std::function<void(EpochId, std::uint64_t key)> on_done;
    std::function<void(EpochId, const ChannelFault&)> on_fault;
    /// Frames that are not the executor's. They travel on channel 0.
    std::function<void(int rank, const FrameHeader&)> on_control;
    std::function<void(EpochId, const std::vector<LinkSample>&)> on_samples;
  };

  Channel(Reactor& reactor, std::uint32_t index, ChannelOptions options, Callbacks callbacks);

  /// Links open on first use.
  void begin_epoch(EpochPtr epoch, int rank, std::uint32_t channels);
  /// As `MembershipIo::end_epoch`. False if memory ran out, after which the peer must not go on.
  [[nodiscard]] bool end_epoch(std::uint64_t first_failed) noexcept;
  /// An exception has left the channel's state half changed. From here on only `end_epoch`, the
  /// flows and the two calls below may be asked of it.
  void break_down() noexcept;
  [[nodiscard]] bool broken() const { return broken_; }
  [[nodiscard]] bool holds_calls() const { return executors_.holds_calls(); }
  /// After the last epoch, and as `Executors::clear`.
  void free_memory();

  /// The hello's `tag` is the rank of another member.
  void accept(Greeting greeting);
  void start(Job job);
  void release(std::uint64_t key);
  void send(int rank, const FrameHeader& header) { link_to(rank).send(header); }
  /// As `Link::check_alive`.
  void check_links(int patience, Duration interval);
  [[nodiscard]] bool has_unproven_link() const;
  // As `SurveyorIo`.
  void send_probe(int rank, std::size_t bytes);
  [[nodiscard]] bool is_relayed(int rank) const;

  void append_flows(std::vector<Flow>& flows) { sampler_.append_flows(flows); }

 private:
  Link& link_to(int rank);
  void pump();

  void deepen();
  void trim();
  void report(ChannelFault fault);
  /// A task for the copier's thread that brings the news to the executor of this epoch.
  template <void (Executor::*handler)(std::uint64_t)>
  Task relay(std::uint64_t argument);

  void on_frame(int rank, const FrameHeader& header, std::span<const std::byte> payload) override;
  std::byte* place(int rank, const FrameHeader& header) override;
  void on_placed(int rank, const FrameHeader& header) override;
  void on_sent(std::uint64_t token) override;
  void on_link_failed(int rank, const Error& cause) override;

  bool send(int rank, const FrameHeader& header, const std::byte* payload,
            std::uint64_t token) override;
  void copy(cuda::Lease* lease, const cuda::Copy& copy,
            std::optional<std::uint64_t> token) override;
  void await_stream(cuda::Lease& lease, std::uint64_t key) override;
  void on_done(std::uint64_t key) override;
  void on_mismatch(std::uint64_t key, int rank, const std::string& detail) override;
  void on_violation(int rank, const std::string& detail) override;
  void on_out_of_memory() override;

  Reactor& reactor_;
  std::uint32_t index_;
  ChannelOptions options_;
  Callbacks callbacks_;
  SlotPool slots_;
  SlotPool undo_pages_;
  Deferred pump_;
  Timer resume_;
  Timer trim_;
  Deferred report_;
  bool broken_ = false;
  bool serves_device_ = false;
  std::optional<ChannelFault> fault_;
  EpochPtr epoch_;
  int rank_ = 0;
  std::size_t affordable_streams_ = 0;
  std::set<PeerId> relayed_;  // In the last epoch.
  FlowSampler sampler_;
  std::vector<std::byte> probe_sink_;
  Executors executors_;
  Executor* executor_ = nullptr;    // Null between epochs.
  cuda::Copier* copier_ = nullptr;  // Set once this epoch has used it.
  std::map<int, Link> links_;       // Last, since they borrow the executor's slots.
};

}  // namespace ferrule
