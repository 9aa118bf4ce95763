// One reactor's share of a communicator. It joins an executor to a set of links: what the executor
// sends goes to the link of that rank, and what arrives goes to the executor or, if it is not
// data, to the owner. It lives inside its reactor.
#pragma once

#include <functional>
#include <optional>

#include "collectives/runtime/channel_memory.h"
#include "collectives/runtime/device_copies.h"
#include "collectives/runtime/executors.h"
#include "collectives/runtime/link_table.h"
#include "collectives/runtime/probe_frames.h"
#include "collectives/runtime/stream_gates.h"
#include "collectives/telemetry/flow_sampler.h"

namespace ferrule {

/// Why a channel cannot go on in this epoch.
struct ChannelFault {
  enum class Kind : std::uint8_t { link, mismatch, memory };

  Kind kind;
  std::uint64_t subject;  ///< The rank of the link, or the number of the call.
  std::string detail;
};

struct ChannelOptions {
  ZeroCopy zero_copy = ZeroCopy::automatic;
  SecretPtr secret;
  Duration trim_interval{};  ///< Pooled memory that goes unused for this long is freed.
};

class Channel final : LinkHandler, ExecutorIo {
 public:
  /// Each is called from the reactor, and only the last two from within a call to the channel.
  struct Callbacks {
    std::function<void(EpochId, std::uint64_t key)> on_done;
    std::function<void(EpochId, const ChannelFault&)> on_fault;
    /// Frames that are not the executor's. They travel on channel 0.
    std::function<void(int rank, const FrameHeader&)> on_control;
    std::function<void(EpochId, const std::vector<LinkSample>&)> on_samples;
    SendKnock send_knock;
  };

  Channel(Reactor& reactor, std::uint32_t index, const ChannelOptions& options,
          Callbacks callbacks);

  void begin_epoch(EpochPtr epoch, int rank, std::uint32_t channels);
  /// As `MembershipIo::end_epoch`. False if memory ran out, after which the peer must not go on.
  [[nodiscard]] bool end_epoch(std::uint64_t first_failed, const Epoch* next) noexcept;
  /// An exception has left the channel's state half changed. From here on only `end_epoch`, the
  /// flows and the three calls below may be asked of it.
  void break_down() noexcept;
  [[nodiscard]] bool broken() const { return broken_; }
  [[nodiscard]] bool holds_calls() const { return executors_.holds_calls(); }
  /// After the last epoch, and as `Executors::clear`.
  void free_memory();

  void start(Job job);
  void release(std::uint64_t key);
  void halt(std::uint64_t key, std::vector<Range>& finished) { executor_->halt(key, finished); }
  [[nodiscard]] LinkTable& links() { return links_; }
  void append_flows(std::vector<Flow>& flows) { sampler_.append_flows(flows); }

 private:
  void pump();
  void deepen();
  void note_fault(ChannelFault fault);
  void on_device_news(void (Executor::*handler)(std::uint64_t), std::uint64_t argument);

  // From the links.
  void on_frame(int rank, const FrameHeader& header, std::span<const std::byte> payload) override;
  std::byte* place(int rank, const FrameHeader& header) override;
  void on_placed(int rank, const FrameHeader& header) override;
  void on_remote(int rank, const FrameHeader& header, const RemotePayload& payload) override;
  void on_sent(std::uint64_t token) override;
  void on_link_failed(int rank, const Error& cause) override;

  // From the executor.
  bool send(int rank, const FrameHeader& header, const std::byte* payload,
            std::uint64_t token) override;
  void copy(cuda::Lease* lease, const cuda::Copy& copy,
            std::optional<std::uint64_t> token) override;
  void await_stream(cuda::Lease& lease, std::uint64_t key) override;
  void await_flag(cuda::Flag flag, std::uint64_t key) override { gates_.add(flag, key); }
  void on_done(std::uint64_t key) override;
  void on_mismatch(std::uint64_t key, int rank, const std::string& detail) override;
  void on_violation(int rank, const std::string& detail) override;
  void on_out_of_memory() override;

  Reactor& reactor_;
  std::uint32_t index_;
  Callbacks callbacks_;
  ChannelMemory memory_;
  DeviceCopies device_copies_;
  StreamGates gates_;
  ProbeFrames probes_;
  Deferred pump_;
  Timer resume_;
  Deferred tell_fault_;
  bool broken_ = false;
  std::optional<ChannelFault> fault_;
  EpochPtr epoch_;
  int rank_ = 0;
  bool has_own_core_ = false;  // It would, if all members were on this machine.
  Executors executors_;
  Executor* executor_ = nullptr;  // Null between epochs.
  // Links borrow the executors' slots, so they stand after them and are destroyed first.
  LinkTable links_;
  FlowSampler sampler_;
};

}  // namespace ferrule
