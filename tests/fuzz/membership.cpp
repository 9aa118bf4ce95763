// A master's messages and other peers' votes into one peer's membership and ledger, mixed with its
// own calls. Each starts as what might honestly come next, and is then changed at will.
#include "collectives/protocol/membership.h"

#include <map>

#include "tests/fuzz/messages.h"

namespace ferrule::fuzz {
namespace {

using namespace std::chrono_literals;

constexpr PeerId self = 1;
constexpr std::size_t result_bytes = 4;
constexpr std::uint64_t elements = 8;

struct FakeCall final : Call {
  Terms prepare(const Epoch& /*epoch*/) override { return terms; }
  void start() override {
    started = true;
    if (resumption) resumption->begin_attempt(elements, *current);
    on_start(number);
  }
  [[nodiscard]] std::string_view name() const override { return "call"; }
  [[nodiscard]] std::string describe() const override { return "called"; }
  [[nodiscard]] std::span<std::byte> result() const override {
    FERRULE_ASSERT(!finished);
    return {memory.get(), result_bytes};
  }
  void finish(Result<void> outcome, const EpochPtr& /*epoch*/) override {
    FERRULE_ASSERT(!std::exchange(finished, true));
    FERRULE_ASSERT(!outcome || started);
    // The caller takes any code but these for a bug of its own, or for success.
    FERRULE_ASSERT(outcome || (outcome.error().code >= ErrorCode::invalid_argument &&
                               outcome.error().code <= ErrorCode::closed));
    if (outcome && resumption) {
      std::uint64_t end = 0;
      for (const Range& origin : resumption->origins()) {
        FERRULE_ASSERT(origin.offset == std::exchange(end, origin.end()));
      }
      FERRULE_ASSERT(end == elements);
    }
    memory.reset();
  }

  Terms terms;
  EpochPtr believed;
  const EpochPtr* current = nullptr;
  std::function<void(std::uint64_t number)> on_start;
  bool started = false;
  bool finished = false;
  std::unique_ptr<std::byte[]> memory = std::make_unique<std::byte[]>(result_bytes);
};

class Harness final : LedgerIo, MembershipIo {
 public:
  explicit Harness(Input& input)
      : input_(input),
        membership_(*this, ledger_,
                    {.request = {.self = member_with(self)},
                     .connect_timeout = 3s,
                     .join_timeout = 20s,
                     .master_timeout = 10s}) {}

  void run() {
    membership_.join(now_);
    while (!input_.empty()) {
      act(input_.below(16));
      membership_.follow_up(now_);
    }
    membership_.expel({ErrorCode::outcome_unknown, "the input has ended"});
    for (const auto& call : calls_) FERRULE_ASSERT(call->finished);
  }

 private:
  enum class Line : std::uint8_t { closed, connecting, open };

  void act(std::size_t action) {
    switch (action) {
      case 0:
      case 1:
        return hear(Verdict{next_epoch()});
      case 2:
        return hear(Freeze{epoch_ ? epoch_->id : 0});
      case 3:
        return hear(any_message(input_));
      case 4:
      case 5:
        return submit();
      case 6:
      case 7:
        return hold();
      case 8:
      case 9:
      case 10:
        return vote();
      case 11:
        return pass(input_.below(64) * 50ms);
      case 12:
        return lose_line(input_.rarely() ? ErrorCode::protocol : ErrorCode::unreachable);
      case 13:
        if (epoch_) ledger_.freeze(EpochReport::Cause::link_failed, 0, "reset");
        return;
      case 14:
        if (input_.rarely()) membership_.leave(now_);
        return;
      default:
        for (std::size_t left = input_.below(2 * call_window); left > 0; --left) submit();
    }
  }

  EpochPtr next_epoch() {
    Epoch next{.id = ++last_epoch_, .first_call = report_.held + input_.below(3)};
    if (epoch_) {
      next.parent = epoch_->id;
      next.roster = epoch_->roster + input_.rarely();
    }
    const std::size_t size = 1 + input_.below(5);
    const std::size_t shift = input_.below(size);
    for (std::size_t rank = 0; rank < size; ++rank) {
      next.members.emplace_back(member_with(1 + (rank + shift) % size)).newcomer = !epoch_;
    }
    for (std::uint64_t call = report_.held; call != next.first_call; ++call) {
      next.results.push_back({call, std::string(result_bytes, 'r')});
    }
    for (const CallProgress& progress : report_.progress) {
      Repair& repair = next.repairs.emplace_back(Repair{progress.call});
      for (const Range& range : progress.finished) repair.kept.push_back({range, input_.below(3)});
    }
    if (input_.rarely()) next.failed_calls.push_back({next.first_call + input_.below(4)});
    return std::make_shared<const Epoch>(std::move(next));
  }

  void hear(Message message) {
    if (line_ == Line::connecting) {
      line_ = Line::open;
      membership_.on_master_open(member_with(self), now_);
    }
    if (line_ != Line::open) return;
    const auto received = as_received(input_, std::move(message));
    received ? membership_.on_master_message(*received, now_) : lose_line(ErrorCode::protocol);
  }

  void lose_line(ErrorCode code) {
    if (std::exchange(line_, Line::closed) == Line::closed) return;
    membership_.on_master_closed({code, "it broke"}, now_);
  }

  void submit() {
    const std::uint64_t bits = input_.raw(1);
    const auto call = calls_.emplace_back(std::make_shared<FakeCall>());
    call->terms = {.digest = 1, .early = (bits & 1) != 0};
    call->believed = epoch_;
    call->policy = {.on_peer_loss = (bits & 2) != 0 ? OnPeerLoss::retry : OnPeerLoss::fail,
                    .believed = epoch_.get(),
                    .keeps_input = (bits & 8) == 0,
                    .has_parts = (bits & 4) != 0};
    call->current = &epoch_;
    if (bits >> 5 < 3 && bits % 4 == 2) call->resumption.emplace();
    if ((bits & 16) != 0) call->deadline = now_ + 2s;
    if (bits >> 5 == 6) {
      call->ends_epoch = EpochReport::Cause::admit;
      call->terms.early = true;
    }
    if (bits >> 5 == 7) call->refusal = Error{ErrorCode::invalid_argument, "refused"};
    call->on_start = [this](std::uint64_t number) { start(number); };
    ledger_.submit(call, now_);
  }

  void hold() {
    if (running_.empty()) return;
    const auto at = running_.begin() + static_cast<std::ptrdiff_t>(input_.below(running_.size()));
    const std::uint64_t call = *at;
    running_.erase(at);
    ledger_.on_held(call, now_);
  }

  /// Our own vote, as the rank behind us would send it.
  void vote() {
    if (!epoch_ || !links_open_) return;
    FrameHeader header{.call = epoch_->first_call + input_.below(4), .digest = 1};
    if (!sent_.empty() && !input_.rarely()) {
      header = sent_.front();
      sent_.erase(sent_.begin());
    }
    if (input_.rarely()) input_.mutate(header);
    if (header.kind != FrameKind::announce) header.kind = FrameKind::vote;
    ledger_.on_frame(static_cast<int>(input_.below(epoch_->members.size())), header, now_);
  }

  void pass(Duration time) {
    const TimePoint end = now_ + time;
    for (int ticks = 0; membership_.next_tick() <= end; ++ticks) {
      // Far more than the heartbeats and deadlines of this time: the reactor would be spinning.
      FERRULE_ASSERT(ticks < 10'000);
      now_ = std::max(now_, membership_.next_tick());
      membership_.tick(now_);
    }
    now_ = end;
  }

  void start(std::uint64_t call) {
    FERRULE_ASSERT(links_open_);
    running_.push_back(call);
  }
  void release(std::uint64_t call) override {
    FERRULE_ASSERT(std::count(running_.begin(), running_.end(), call) == 0);
  }
  std::vector<Range> halt(std::uint64_t call) override {
    const std::uint64_t start = input_.below(elements);
    if (std::erase(running_, call) == 0) return {};
    return {{start, 1 + input_.below(elements - start)}};
  }
  void send(int rank, const FrameHeader& header) override {
    FERRULE_ASSERT(links_open_ && rank >= 0 && rank < std::ssize(epoch_->members));
    FERRULE_ASSERT(epoch_->members[rank].id != self);
    sent_.push_back(header);
  }
  void connect_master() override { line_ = Line::connecting; }
  void disconnect_master() override { line_ = Line::closed; }
  void send_master(const Message& message) override {
    if (const auto* report = std::get_if<EpochReport>(&message)) report_ = *report;
    // No master may be able to make this peer send what the next one refuses.
    if (std::holds_alternative<Attach>(message)) FERRULE_ASSERT(through_codec(message).has_value());
  }
  void end_epoch(std::uint64_t /*first_failed*/, const Epoch* /*next*/) override {
    links_open_ = false;
    running_.clear();
    sent_.clear();
  }
  void begin_epoch(const EpochPtr& epoch, int rank) override {
    FERRULE_ASSERT(!out_ && epoch->members.at(rank).id == self);
    links_open_ = true;
    epoch_ = epoch;
    input_.remember(epoch->id);
    input_.remember(epoch->first_call);
  }
  void on_out(const Error& /*error*/) override { FERRULE_ASSERT(!std::exchange(out_, true)); }

  Input& input_;
  TimePoint now_{1h};
  Ledger ledger_{*this};
  Membership membership_;
  Line line_ = Line::closed;
  bool links_open_ = false;
  bool out_ = false;
  EpochPtr epoch_;
  EpochId last_epoch_ = 0;
  EpochReport report_;
  std::vector<std::shared_ptr<FakeCall>> calls_;
  std::vector<std::uint64_t> running_;
  std::vector<FrameHeader> sent_;
};

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ferrule::fuzz::Input input(data, size);
  ferrule::fuzz::Harness(input).run();
  return 0;
}
