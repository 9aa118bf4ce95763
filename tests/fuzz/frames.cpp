// Frames into the executor, the ledger and the mailbox. A few peers run real calls over links in
// memory, so the frames carry true keys and digests. The fuzzer picks the order of delivery, and
// changes, repeats, drops and invents frames on the way.
#include <deque>
#include <list>
#include <numeric>

#include "collectives/calls/collective_call.h"
#include "collectives/executor/executor.h"
#include "collectives/protocol/ledger.h"
#include "collectives/runtime/mailbox.h"
#include "collectives/runtime/planner.h"
#include "engine/base/diagnostics.h"
#include "master/core/repair.h"
#include "tests/fuzz/input.h"

namespace ferrule::fuzz {
namespace {

using Words = std::vector<std::uint32_t>;

constexpr TimePoint now{std::chrono::hours(1)};
/// Small, so that short buffers need credit and several waves.
constexpr std::size_t slice_bytes = 32;
constexpr std::size_t max_calls = 48;
/// Twice what an executor may hold back, since slots are rounded up, and a margin.
constexpr std::size_t max_staging_bytes = 136 * mib;

/// What all peers agree on. Part sizes differ by rank only if it is uneven.
struct Recipe {
  Collective collective;
  Algorithm algorithm;
  std::size_t count;
  int root;
  bool in_place;
  bool uneven;
  bool resume;
};

/// Its buffers are freed once it is done, so AddressSanitizer sees any later touch.
struct Loaned {
  std::shared_ptr<detail::Operation> operation;
  Words input;
  Words output;
  bool resumes = false;
};

struct Frame {
  FrameHeader header;
  const std::byte* borrowed = nullptr;
  std::uint64_t token = 0;
  std::vector<std::byte> payload{};
  std::byte* place = nullptr;  ///< Set while it is half received.
};

class Peer final : LedgerIo, ExecutorIo, MailboxIo {
 public:
  Peer(const EpochPtr& epoch, int rank)
      : outbox(epoch->members.size()),
        view_(View::of(epoch, epoch->members[rank].id, nullptr)),
        ring_(epoch->members.size()) {
    std::iota(ring_.begin(), ring_.end(), 0);
    // From the heap, which is cheaper than a huge page and has AddressSanitizer's fences.
    FERRULE_ASSERT(slots_.grow(16 * kib) && undo_pages_.grow(16 * kib));
    begin_epoch(epoch);
  }

  EpochReport epoch_report() {
    ledger_.freeze(EpochReport::Cause::asked);
    return ledger_.epoch_report();
  }

  [[nodiscard]] bool can_adopt(const Epoch& epoch) const {
    return ledger_.can_adopt(epoch, epoch.members[view_->rank].id);
  }

  void begin_epoch(const EpochPtr& epoch) {
    for (std::deque<Frame>& link : outbox) link.clear();
    ledger_.take_repairs(*epoch);
    if (executor_) roll_back(epoch->first_call);
    executor_.emplace(static_cast<ExecutorIo&>(*this), slots_, undo_pages_, Executor::Share{});
    mailbox_.begin_epoch(epoch, view_->rank, now);
    ledger_.adopt(epoch, view_->rank, now);
    settle();
  }

  void call(const Recipe& recipe) {
    Request request{.collective = recipe.collective, .root = recipe.root};
    const bool collects =
        recipe.collective == Collective::all_gather || recipe.collective == Collective::gather;
    const bool exchanges = recipe.collective == Collective::all_to_all;
    request.uneven = recipe.uneven && request.has_parts() && !request.has_root();
    std::vector<std::size_t> parts(ring_.size(), recipe.count);
    for (std::size_t rank = 0; request.uneven && rank < parts.size(); ++rank) {
      parts[rank] = recipe.count * ((rank + (exchanges ? view_->rank : 0)) % 3);
    }
    if (request.uneven) request.counts = parts;
    if (request.uneven && exchanges) request.receive_counts = parts;
    const std::size_t own = recipe.collective == Collective::barrier ? 0 : parts[view_->rank];
    const std::size_t whole =
        request.has_parts() ? std::accumulate(parts.begin(), parts.end(), std::size_t{0}) : own;

    Loaned& loaned = lend(collects ? own : whole, collects || exchanges ? whole : own);
    request.input = borrow(loaned.input);
    request.output = borrow_mut(loaned.output);
    // Away from its root a scatter has no input, and a failure leaves its output unspecified.
    const bool has_input = recipe.collective != Collective::scatter || view_->rank == recipe.root;
    if (recipe.in_place && has_input && !collects && !request.uneven) {
      request.output.data =
          loaned.input.data() + (request.has_parts() && !exchanges ? own * view_->rank : 0);
    }
    FERRULE_ASSERT(request.validate(view_->rank, static_cast<int>(ring_.size())).has_value());
    const auto call = std::make_shared<CollectiveCall>(std::move(request), recipe.algorithm);
    call->view = view_;
    call->policy = call->request.retry_policy(view_->epoch.get());
    // Also one that is small enough to commit early, which the library would start again instead.
    loaned.resumes = recipe.resume && recipe.collective == Collective::all_reduce;
    if (loaned.resumes) call->resumption.emplace();
    if (recipe.resume) call->choose_stand_in();
    call->on_start = [this](CollectiveCall& due) { start(due); };
    loaned.operation = call;
    ledger_.submit(call, now);
    settle();
  }

  void transmit(bool sending, PeerId other, std::size_t count, std::uint32_t tag,
                TimePoint deadline) {
    Loaned& loaned = lend(sending ? count : 0, sending ? 0 : count);
    const auto call = std::make_shared<Transmission>();
    call->view = view_;
    call->sending = sending;
    call->data = borrow(sending ? loaned.input : loaned.output);
    call->peer = other;
    call->tag = tag;
    call->deadline = deadline;
    loaned.operation = call;
    mailbox_.submit(call);
    settle();
  }

  void expire() {
    faulted |= !mailbox_.expire(now);
    ledger_.tick(now + std::chrono::seconds(1));
    settle();
  }

  // As `Channel` and `LocalPeer` pass frames on. Like them, these go on after a fault.

  void on_frame(int rank, const FrameHeader& header, std::span<const std::byte> payload) {
    if (header.kind == FrameKind::slice || header.kind == FrameKind::credit ||
        header.kind == FrameKind::extent) {
      executor_->on_frame(rank, header, payload);
    } else if (!payload.empty()) {
      faulted = true;
    } else if (header.kind == FrameKind::vote || header.kind == FrameKind::announce) {
      ledger_.on_frame(rank, header, now);
      faulted |= ledger_.frozen();
    } else {
      faulted |= !mailbox_.on_frame(rank, header);
    }
    free_what_is_done();
  }

  Executor& executor() { return *executor_; }

  void settle() {
    while (executor_->pump()) {
    }
    faulted |= ledger_.frozen();
    free_what_is_done();
    FERRULE_ASSERT(staging_bytes_.get() <= max_staging_bytes);
  }

  /// Whatever has arrived, the calls that fail get their inputs back.
  void end() {
    roll_back(ledger_.committed());
    executor_.reset();
    for (const Loaned& loaned : loans_) {
      if (!loaned.operation->done.is_set() && !loaned.resumes)
        FERRULE_ASSERT(loaned.input == pattern(loaned.input.size()));
    }
    ledger_.fail_all({ErrorCode::closed, "the input has ended"});
    mailbox_.fail_all({ErrorCode::closed, "the input has ended"});
    for (const Loaned& loaned : loans_) FERRULE_ASSERT(loaned.operation->done.is_set());
  }

  [[nodiscard]] bool has_collectives() const { return ledger_.busy(); }

  std::vector<std::deque<Frame>> outbox;
  bool faulted = false;
  bool has_wrong_sum = false;

 private:
  static Words pattern(std::size_t count) {
    Words words(count);
    std::iota(words.begin(), words.end(), 1);
    return words;
  }

  Loaned& lend(std::size_t input_count, std::size_t output_count) {
    return loans_.emplace_back(Loaned{nullptr, pattern(input_count), Words(output_count)});
  }

  void free_what_is_done() {
    loans_.remove_if([&](const Loaned& loaned) {
      if (!loaned.operation->done.is_set()) return false;
      if (loaned.resumes && loaned.operation->outcome) {
        const auto& call = static_cast<const CollectiveCall&>(*loaned.operation);
        const auto* sums = static_cast<const std::uint32_t*>(call.request.output.data);
        for (std::size_t index = 0; index < call.request.count; ++index) {
          has_wrong_sum |= sums[index] != (index + 1) * ring_.size();
        }
      }
      return true;
    });
  }

  void start(CollectiveCall& call) {
    Shape shape = call.shape;
    shape.rank = view_->rank;
    shape.ring = ring_;
    Layout layout = call.work().layout(shape);
    std::vector<FinishedPart> finished;
    if (call.resumption) {
      call.resumption->begin_attempt(call.request.count, view_->epoch);
      finished = finished_parts(*call.resumption, *view_->epoch);
      shape.finished = finished;
      layout.resumable = true;
      layout.restore = false;
    }
    executor_->start({.key = call.number,
                      .digest = call.digest,
                      .plan = std::make_shared<const Plan>(make_schedule(shape, call.algorithm),
                                                           layout, slice_bytes),
                      .input = bytes_of(call.work().input).data(),
                      .output = bytes_of(call.work().output).data(),
                      .peers = static_cast<std::uint32_t>(shape.peers)});
  }
  void roll_back(std::uint64_t first_failed) {
    std::size_t budget = SIZE_MAX;
    FERRULE_ASSERT(executor_->roll_back(first_failed) &&
                   executor_->restore(budget, [](auto) { return false; }));
  }

  void release(std::uint64_t call) override { executor_->release(call); }
  std::vector<Range> halt(std::uint64_t call) override {
    std::vector<Range> finished;
    executor_->halt(call, finished);
    return finished;
  }
  void send(int rank, const FrameHeader& header) override { send(rank, header, nullptr, 0); }

  /// Full slices are borrowed and others copied, so that both ways occur.
  bool send(int rank, const FrameHeader& header, const std::byte* payload,
            std::uint64_t token) override {
    FERRULE_ASSERT(rank != view_->rank);
    Frame& frame = outbox.at(rank).emplace_back(Frame{header, nullptr, token});
    frame.payload.assign(payload, payload + header.length);
    if (header.length == slice_bytes) frame.borrowed = payload;
    return frame.borrowed == nullptr;
  }
  void copy(cuda::Lease*, const cuda::Copy&, std::optional<std::uint64_t>) override {
    std::abort();
  }
  void await_flag(cuda::Flag, std::uint64_t) override { std::abort(); }
  void await_stream(cuda::Lease&, std::uint64_t) override { std::abort(); }
  void on_done(std::uint64_t key) override {
    (key & transfer_bit) != 0 ? mailbox_.on_done(key) : ledger_.on_held(key, now);
  }
  void on_mismatch(std::uint64_t, int, const std::string&) override { faulted = true; }
  void on_violation(int, const std::string&) override { faulted = true; }
  void on_out_of_memory() override { faulted = true; }

  void start_transfer(Job job) override { executor_->start(std::move(job)); }
  void release_transfer(std::uint64_t key) override { executor_->release(key); }

  std::shared_ptr<const View> view_;
  std::vector<int> ring_;
  std::list<Loaned> loans_;
  Counter staging_bytes_;
  Counter undo_bytes_;
  SlotPool slots_{staging_bytes_};
  SlotPool undo_pages_{undo_bytes_};
  std::optional<Executor> executor_;
  Ledger ledger_{*this};
  Mailbox mailbox_{*this, slice_bytes};
};

class Harness {
 public:
  explicit Harness(Input& input) : input_(input), size_(2 + static_cast<int>(input.below(3))) {
    Epoch epoch{.id = 1};
    for (int rank = 0; rank < size_; ++rank) epoch.members.push_back({.id = id_of(rank)});
    epoch_ = std::make_shared<const Epoch>(std::move(epoch));
    for (int rank = 0; rank < size_; ++rank) peers_.emplace_back(epoch_, rank);
    made_.resize(size_);
  }

  void run() {
    while (!input_.empty()) {
      const std::size_t action = input_.below(16);
      const auto pair = static_cast<int>(input_.raw(1));
      act(action, pair % size_, (pair % size_ + 1 + pair / size_ % (size_ - 1)) % size_);
    }
    for (int rank = 0; rank < size_; ++rank) catch_up(rank);
    while (deliver_one_each()) {
    }
    for (Peer& peer : peers_) {
      // In any order of delivery, honest frames cause no fault and finish every collective.
      FERRULE_ASSERT(tampered_ || !(peer.faulted || peer.has_collectives() || peer.has_wrong_sum));
      peer.end();
    }
  }

 private:
  static PeerId id_of(int rank) { return rank + 1; }

  void act(std::size_t action, int from, int to) {
    std::deque<Frame>& link = peers_[from].outbox[to];
    const bool can_tamper = !link.empty() && link.front().place == nullptr;
    tampered_ = tampered_ || action >= 10;
    if (action <= 1 && recipes_.size() < max_calls) {
      recipes_.push_back(draw_recipe());
      for (int rank = 0; rank < size_; ++rank) {
        if (action == 0 || rank == from) catch_up(rank);
      }
    } else if (action == 2 || action == 3) {
      transmit(from, to);
    } else if (action == 4) {
      deliver_one_each();
    } else if (action <= 6) {
      deliver(from, to);
    } else if (action == 7) {
      begin_to_deliver(from, to);
    } else if (action == 8) {
      input_.rarely() ? end_epoch() : begin_to_deliver(from, to);
    } else if (action == 9) {
      catch_up(from);
    } else if (action == 10) {
      peers_[from].expire();
    } else if (action == 11 && can_tamper) {
      input_.mutate(link.front().header);
    } else if (action == 12 && can_tamper) {
      link.push_front({.header = link.front().header, .payload = link.front().payload});
    } else if (action == 13 && can_tamper) {
      link.front().header.kind = FrameKind::pong;
    } else if (action == 14 && (link.empty() || can_tamper)) {
      link.push_front({input_.header()});
    } else if (action == 15 && link.empty() && input_.rarely()) {
      flood(from, to);
    }
  }

  Recipe draw_recipe() {
    return {static_cast<Collective>(input_.below(11)),
            static_cast<Algorithm>(input_.below(6)),
            input_.below(64),
            static_cast<int>(input_.below(size_)),
            input_.flag(),
            input_.flag(),
            input_.flag()};
  }

  /// What the frames have left in the mailboxes and ledgers lives on in the next epoch.
  void end_epoch() {
    std::deque<EpochReport> reports;
    std::vector<Reporter> reporters(size_);
    for (int rank = 0; rank < size_; ++rank) {
      reporters[rank] = {rank, &reports.emplace_back(peers_[rank].epoch_report())};
    }
    Settlement settlement = settle(*epoch_, reporters);
    Epoch next = *epoch_;
    next.first_call = settlement.first_call;
    next.results = std::move(settlement.results);
    next.failed_calls = std::move(settlement.failed_calls);
    next.repairs = plan_repairs(*epoch_, reporters, next.first_call);
    const auto agrees = [&](const Peer& peer) { return peer.can_adopt(next); };
    if (!std::all_of(peers_.begin(), peers_.end(), agrees)) return FERRULE_ASSERT(tampered_);
    epoch_ = std::make_shared<const Epoch>(std::move(next));
    for (Peer& peer : peers_) peer.begin_epoch(epoch_);
  }

  void catch_up(int rank) {
    while (made_[rank] < recipes_.size()) peers_[rank].call(recipes_[made_[rank]++]);
  }

  void transmit(int from, int to) {
    const std::uint64_t bits = input_.raw(1);
    const std::size_t count = input_.below(64);
    if (bits >> 5 == 7) to = from;
    const TimePoint deadline = (bits & 8) != 0 ? now : never;
    if (bits % 4 != 1) peers_[from].transmit(true, id_of(to), count, count % 2, deadline);
    if (bits % 4 != 2) {
      peers_[to].transmit(false, (bits & 4) != 0 ? 0 : id_of(from), count, count % 2,
                          (bits & 16) != 0 ? now : never);
    }
  }

  /// As a stream does for a large frame: it asks for a place, and fills it later.
  void begin_to_deliver(int from, int to) {
    std::deque<Frame>& link = peers_[from].outbox[to];
    if (link.empty() || link.front().place != nullptr || link.front().header.length == 0) return;
    link.front().place = peers_[to].executor().place(from, link.front().header);
    peers_[to].settle();
  }

  bool deliver(int from, int to) {
    std::deque<Frame>& link = peers_[from].outbox[to];
    if (link.empty()) return false;
    Frame frame = std::move(link.front());
    link.pop_front();
    input_.remember(frame.header.call);
    input_.remember(frame.header.digest);
    if (frame.borrowed != nullptr) {
      // The sender must have left it alone for as long as the link had it.
      FERRULE_ASSERT(std::equal(frame.payload.begin(), frame.payload.end(), frame.borrowed));
      peers_[from].executor().on_sent(frame.token);
      peers_[from].settle();
    }
    // No stream holds a larger one whole.
    if (frame.header.length > 2 * mib) return true;
    frame.payload.resize(frame.header.length);
    if (frame.place != nullptr) {
      std::copy(frame.payload.begin(), frame.payload.end(), frame.place);
      peers_[to].executor().on_placed(from, frame.header);
    } else if (frame.header.kind != FrameKind::pong) {
      peers_[to].on_frame(from, frame.header, frame.payload);
    }
    peers_[to].settle();
    return true;
  }

  bool deliver_one_each() {
    bool delivered = false;
    for (int from = 0; from < size_; ++from) {
      for (int to = 0; to < size_; ++to) delivered |= deliver(from, to);
    }
    return delivered;
  }

  /// More slices for calls that are never made than a peer may hold. They are left unwritten.
  void flood(int from, int to) {
    FrameHeader header{.kind = FrameKind::slice, .length = max_slot_bytes, .call = max_calls};
    for (std::size_t bytes = 0; bytes <= max_staging_bytes; bytes += header.length, ++header.call) {
      FERRULE_ASSERT(peers_[to].executor().place(from, header) != nullptr);
      peers_[to].executor().on_placed(from, header);
    }
    peers_[to].settle();
  }

  Input& input_;
  int size_;
  EpochPtr epoch_;
  std::deque<Peer> peers_;
  std::vector<Recipe> recipes_;
  std::vector<std::size_t> made_;
  bool tampered_ = false;
};

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ferrule::fuzz::Input input(data, size);
  ferrule::fuzz::Harness(input).run();
  return 0;
}
