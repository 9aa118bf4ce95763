// Watches are one-shot polls, armed again before each wait. Transfers are sends and receives.
#include <liburing.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <map>

#include "engine/base/diagnostics.h"
#include "engine/base/fifo.h"
#include "engine/base/fork.h"
#include "engine/loop/backend.h"

namespace ferrule {
namespace {

// From Linux 6.2; liburing 2.3 lacks them.
constexpr unsigned report_usage = 1U << 3;   // IORING_SEND_ZC_REPORT_USAGE
constexpr unsigned usage_copied = 1U << 31;  // IORING_NOTIF_USAGE_ZC_COPIED

constexpr unsigned ring_entries = 256;

/// The low two bits of a request's user data; the rest is a watch or an index into `transfers_`.
enum Purpose : std::uint64_t { poll_in, poll_out, transfer, cancellation };

constexpr std::uint64_t label(std::uint64_t index, Purpose purpose) { return index << 2 | purpose; }

class UringBackend final : public Backend, Offload {
 public:
  explicit UringBackend(Counters& counters) : counters_(counters) {}
  ~UringBackend() override {
    if (!opened_) return;
    ForkBarrier barrier;
    barrier.mark(ring_.ring_fd, false);
    io_uring_queue_exit(&ring_);
  }

  Result<void> open() {
    ForkBarrier barrier;
    // Deferred task work (Linux 6.1) spares the thread an interrupt for each completion.
    int status = io_uring_queue_init(ring_entries, &ring_,
                                     IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN);
    if (status == -EINVAL) status = io_uring_queue_init(ring_entries, &ring_, 0);
    if (status < 0) return system_error("io_uring_setup", -status);
    opened_ = true;
    // A child that held the ring would keep its requests alive, and with them our sockets.
    barrier.mark(ring_.ring_fd, true);
    io_uring_ring_dontfork(&ring_);

    const std::unique_ptr<io_uring_probe, decltype(&io_uring_free_probe)> probe(
        io_uring_get_probe_ring(&ring_), &io_uring_free_probe);
    const auto has = [&](int opcode) {
      return probe && io_uring_opcode_supported(probe.get(), opcode) != 0;
    };
    constexpr unsigned features = IORING_FEAT_FAST_POLL | IORING_FEAT_NODROP | IORING_FEAT_EXT_ARG;
    const auto opcodes = {IORING_OP_POLL_ADD, IORING_OP_ASYNC_CANCEL, IORING_OP_SEND,
                          IORING_OP_RECV,     IORING_OP_READ_FIXED,   IORING_OP_WRITE_FIXED};
    if ((ring_.features & features) != features ||
        !std::all_of(opcodes.begin(), opcodes.end(), has)) {
      return Error{ErrorCode::system, "io_uring needs Linux 5.11"};
    }
    zero_copy_ = has(IORING_OP_SEND_ZC);
    return {};
  }

  void watch(std::uint64_t watch, int descriptor, unsigned events) override {
    Polls& polls = polls_[watch];
    polls.descriptor = descriptor;
    polls.wanted = events;
    to_arm_.push_back(watch);
  }

  void forget(std::uint64_t watch) override {
    const auto found = polls_.find(watch);
    if (found == polls_.end()) return;
    forgotten_.insert(polls_.extract(found));
  }

  void prepare() override {
    for (const auto& [watch, polls] : forgotten_) {
      if ((polls.armed & POLLIN) != 0) cancel(label(watch, poll_in));
      if ((polls.armed & POLLOUT) != 0) cancel(label(watch, poll_out));
    }
    forgotten_.clear();
    for (const std::uint64_t watch : to_arm_) {
      const auto found = polls_.find(watch);
      if (found == polls_.end()) continue;
      arm(watch, found->second, poll_in);
      arm(watch, found->second, poll_out);
    }
    to_arm_.clear();
  }

  void wait(Duration timeout) override {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
    __kernel_timespec limit{seconds.count(), std::chrono::nanoseconds(timeout - seconds).count()};
    io_uring_cqe* first = nullptr;
    if (timeout == Duration::zero() || !completions_.empty()) {
      io_uring_submit_and_get_events(&ring_);
    } else {
      io_uring_submit_and_wait_timeout(&ring_, &first, 1, &limit, nullptr);
    }
  }

  void collect(std::vector<Readiness>& ready) override {
    reap();
    while (!completions_.empty()) {
      const Completion completion = completions_.front();
      const auto purpose = static_cast<Purpose>(completion.label & 3);
      const std::uint64_t index = completion.label >> 2;
      // First, since it may throw, and a watch that is not armed again would be deaf for good.
      if (purpose != transfer) to_arm_.push_back(index);
      completions_.pop();
      if (purpose == transfer) {
        complete(index, completion);
        continue;
      }
      --armed_polls_;
      if (const auto found = polls_.find(index); found != polls_.end()) {
        found->second.armed &= ~event_of(purpose);
        if (completion.result > 0) ready.push_back({index, event_of(purpose)});
      }
    }
  }

  Offload* offload() override { return this; }

 private:
  struct Polls {
    int descriptor = -1;
    unsigned wanted = 0;
    unsigned armed = 0;
  };

  struct Completion {
    std::uint64_t label;
    int result;
    unsigned flags;
  };

  struct InFlight {
    enum class State : std::uint8_t { over, running, pinned };

    Transfer transfer;  ///< Its owner is null once abandoned.
    State state = State::over;

    [[nodiscard]] bool is_orphan() const {
      return state == State::pinned && transfer.owner == nullptr;
    }
  };

  static unsigned event_of(Purpose purpose) { return purpose == poll_in ? POLLIN : POLLOUT; }

  void register_memory(std::span<std::byte> memory) override {
    const iovec range{memory.data(), memory.size()};
    const int status = io_uring_register_buffers(&ring_, &range, 1);
    if (status == 0) {
      registered_ = memory;
    } else {
      log_debug("{}", system_error("staging slots are not registered", -status).message);
    }
  }

  [[nodiscard]] bool supports_zero_copy() const override { return zero_copy_; }

  [[nodiscard]] bool busy() const override { return free_.size() < transfers_.size(); }

  [[nodiscard]] bool is_registered(const Transfer& transfer) const {
    return transfer.data >= registered_.data() &&
           transfer.data + transfer.size <= registered_.data() + registered_.size();
  }

  void submit(const Transfer& request) override {
    if (free_.empty()) {
      make_room_for(2);
      if (free_.capacity() == transfers_.size()) free_.reserve(2 * transfers_.size() + 1);
      transfers_.emplace_back();
      free_.push_back(transfers_.size() - 1);
    }
    const std::size_t index = free_.back();
    free_.pop_back();
    transfers_[index] = {request, InFlight::State::running};

    // READ_FIXED and WRITE_FIXED are the one way to a registered buffer that every kernel has.
    // A write takes no MSG_NOSIGNAL, which is why the reactor's thread blocks SIGPIPE.
    io_uring_sqe* entry = next_entry();
    const bool fixed = is_registered(request);
    const auto size = static_cast<unsigned>(request.size);
    constexpr int flags = MSG_WAITALL | MSG_NOSIGNAL;
    if (request.kind == Transfer::Kind::send_zero_copy) {
      io_uring_prep_send_zc(entry, request.socket, request.data, size, flags,
                            report_usage | (fixed ? IORING_RECVSEND_FIXED_BUF : 0));
      entry->buf_index = 0;
    } else if (request.kind == Transfer::Kind::send && fixed) {
      io_uring_prep_write_fixed(entry, request.socket, request.data, size, 0, 0);
    } else if (request.kind == Transfer::Kind::send) {
      io_uring_prep_send(entry, request.socket, request.data, size, flags);
    } else if (fixed) {
      io_uring_prep_read_fixed(entry, request.socket, request.data, size, 0, 0);
    } else {
      // Without MSG_WAITALL, so that a slow link shows its progress and is not taken for dead.
      io_uring_prep_recv(entry, request.socket, request.data, size, 0);
    }
    io_uring_sqe_set_data64(entry, label(index, transfer));
  }

  void abandon(const TransferOwner* owner) override {
    const auto held = [&](const InFlight& entry) {
      return entry.state == InFlight::State::running && entry.transfer.owner == owner;
    };
    for (std::size_t index = 0; index < transfers_.size(); ++index) {
      if (held(transfers_[index])) cancel(label(index, transfer));
    }
    while (std::any_of(transfers_.begin(), transfers_.end(), held)) {
      io_uring_submit_and_wait(&ring_, 1);
      reap();
    }
    for (InFlight& entry : transfers_) {
      if (entry.transfer.owner == owner) entry.transfer.owner = nullptr;
    }
  }

  [[nodiscard]] bool has_orphans() const override {
    return std::any_of(transfers_.begin(), transfers_.end(), std::mem_fn(&InFlight::is_orphan));
  }

  [[nodiscard]] bool pins(std::span<const std::byte> memory) const override {
    return std::any_of(transfers_.begin(), transfers_.end(), [&](const InFlight& entry) {
      return entry.is_orphan() && entry.transfer.data < memory.data() + memory.size() &&
             memory.data() < entry.transfer.data + entry.transfer.size;
    });
  }

  /// For so many more completions, so that `reap` never has to allocate.
  void make_room_for(std::size_t more) {
    completions_.reserve(armed_polls_ + 2 * transfers_.size() + more);
  }

  void complete(std::size_t index, const Completion& completion) {
    const Transfer done = transfers_[index].transfer;
    const bool more = (completion.flags & IORING_CQE_F_MORE) != 0;
    if (!more) free_.push_back(index);
    if (done.owner == nullptr) return;
    if ((completion.flags & IORING_CQE_F_NOTIF) != 0) {
      return done.owner->on_unpinned(done, (completion.result & usage_copied) != 0);
    }
    if (completion.result > 0 && is_registered(done)) {
      (done.kind == Transfer::Kind::receive ? counters_.registered_receives
                                            : counters_.registered_sends) += 1;
    }
    done.owner->on_transferred(done, completion.result, more);
  }

  /// Moves completions out of the ring without acting on them, so that `abandon` can wait inside a
  /// callback.
  void reap() {
    io_uring_cqe* entry = nullptr;
    while (io_uring_peek_cqe(&ring_, &entry) == 0) {
      const std::uint64_t purpose = entry->user_data & 3;
      if (purpose == transfer) {
        transfers_[entry->user_data >> 2].state = (entry->flags & IORING_CQE_F_MORE) != 0
                                                      ? InFlight::State::pinned
                                                      : InFlight::State::over;
      }
      if (purpose != cancellation) completions_.push({entry->user_data, entry->res, entry->flags});
      io_uring_cqe_seen(&ring_, entry);
    }
  }

  void arm(std::uint64_t watch, Polls& polls, Purpose purpose) {
    const unsigned event = event_of(purpose);
    if ((polls.wanted & ~polls.armed & event) == 0) return;
    make_room_for(1);
    ++armed_polls_;
    polls.armed |= event;
    io_uring_sqe* entry = next_entry();
    io_uring_prep_poll_add(entry, polls.descriptor, event);
    io_uring_sqe_set_data64(entry, label(watch, purpose));
  }

  void cancel(std::uint64_t request) {
    io_uring_sqe* entry = next_entry();
    io_uring_prep_cancel64(entry, request, 0);
    io_uring_sqe_set_data64(entry, label(0, cancellation));
  }

  io_uring_sqe* next_entry() {
    while (io_uring_sq_space_left(&ring_) == 0) {
      io_uring_submit(&ring_);
      reap();
    }
    return io_uring_get_sqe(&ring_);
  }

  Counters& counters_;
  io_uring ring_{};
  bool opened_ = false;
  bool zero_copy_ = false;
  std::span<std::byte> registered_;
  std::map<std::uint64_t, Polls> polls_;
  std::map<std::uint64_t, Polls> forgotten_;  // Their polls are yet to be cancelled.
  std::vector<std::uint64_t> to_arm_;
  std::size_t armed_polls_ = 0;  // Whose completions have not been collected.
  std::vector<InFlight> transfers_;
  std::vector<std::size_t> free_;
  Fifo<Completion> completions_;
};

}  // namespace

Result<std::unique_ptr<Backend>> make_uring_backend(Counters& counters) {
  auto backend = std::make_unique<UringBackend>(counters);
  if (auto opened = backend->open(); !opened) return opened.error();
  return backend;
}

}  // namespace ferrule
