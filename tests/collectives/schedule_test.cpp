// Every schedule through the real plan and executor, without sockets: frames are delivered in a
// seeded random order, whole or through `place`, and senders learn late that they were sent. Some
// ranks pass their memory as a device's, whose copies are carried out late and in any order.
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "collectives/calls/collective_call.h"
#include "collectives/calls/epoch_hierarchy.h"
#include "collectives/executor/executor.h"
#include "tests/support/cluster.h"
#include "tests/support/landscape.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

/// Small, so that small buffers have many waves.
constexpr std::size_t slice_bytes = 256;

class Network {
 public:
  /// The cost model takes an element for `element_bytes`, so that small buffers also get the
  /// arrangements of large ones.
  Network(const Spec& spec, int peers, Algorithm preferred, const Hierarchy* hierarchy = nullptr,
          std::size_t element_bytes = 4)
      : random_(spec.seed), hierarchy_(hierarchy), element_bytes_(element_bytes) {
    ring_.resize(peers);
    std::iota(ring_.begin(), ring_.end(), 0);
    std::shuffle(ring_.begin(), ring_.end(), random_);
    for (int rank = 0; rank < peers; ++rank) {
      ranks_.emplace_back(*this, Trial(spec, rank, peers), rank).prepare(preferred);
      unstarted_.push_back(rank);
    }
    std::shuffle(unstarted_.begin(), unstarted_.end(), random_);
  }

  /// Returns the number of events, which is at most `limit`.
  std::size_t run(std::size_t limit) {
    std::size_t events = 0;
    for (; events < limit; ++events) {
      const std::size_t choices = wires_.size() + receipts_.size() + !unstarted_.empty();
      if (!paused_.empty() && (choices == 0 || random_() % 2 == 0)) {
        std::swap(paused_[random_() % paused_.size()], paused_.back());
        Rank& rank = *paused_.back();
        paused_.pop_back();
        rank.pump();
        continue;
      }
      if (!copies_.empty() && (choices == 0 || random_() % 2 == 0)) {
        std::swap(copies_[random_() % copies_.size()], copies_.back());
        const Copying copying = carry_out_last_copy();
        copying.owner->executor.on_copied(copying.token);
        copying.owner->pump();
        continue;
      }
      if (choices == 0) break;
      const std::size_t pick = random_() % choices;
      if (pick < wires_.size()) {
        deliver(std::next(wires_.begin(), static_cast<std::ptrdiff_t>(pick)));
      } else if (pick < wires_.size() + receipts_.size()) {
        std::swap(receipts_[pick - wires_.size()], receipts_.back());
        const auto [rank, token] = receipts_.back();
        receipts_.pop_back();
        ranks_[rank].executor.on_sent(token);
        ranks_[rank].pump();
      } else {
        Rank& rank = ranks_[unstarted_.back()];
        unstarted_.pop_back();
        rank.executor.start(rank.job);
        rank.pump();
      }
    }
    return events;
  }

  void expect_results() {
    for (Rank& rank : ranks_) {
      ASSERT_TRUE(rank.done) << rank.request.name() << " is stuck among " << ranks_.size();
      ASSERT_TRUE(rank.trial.has_result());
    }
  }

  void roll_back_and_expect_inputs() {
    while (!copies_.empty()) carry_out_last_copy();
    for (Rank& rank : ranks_) {
      ASSERT_TRUE(rank.executor.roll_back(0));
      // A piece at a time, as after a large call.
      for (std::size_t budget = 1; !rank.executor.restore(budget, [](auto) { return false; });) {
        budget = 1;
      }
      ASSERT_TRUE(rank.trial.has_input());
    }
  }

 private:
  struct Frame {
    FrameHeader header;
    const std::byte* payload;
    std::uint64_t token;
  };
  using Wires = std::map<std::pair<int, int>, std::deque<Frame>>;

  struct Rank final : ExecutorIo {
    Rank(Network& owner, Trial own_trial, int own_rank)
        : network(owner), trial(std::move(own_trial)), rank(own_rank) {}

    void prepare(Algorithm preferred) {
      const auto peers = static_cast<int>(network.ring_.size());
      if (network.random_() % 3 == 0) trial.lend_from_device(trial.memory().data());
      request = trial.request();
      ASSERT_TRUE(succeeds(request.validate(rank, peers)));
      Shape shape{request.collective,     rank,          peers,
                  request.root,           request.count, request.counts,
                  request.receive_counts, network.ring_};
      shape.hierarchy = network.hierarchy_;
      shape.element_bytes = network.element_bytes_;
      const Schedule schedule = make_schedule(shape, choose_algorithm(shape, preferred));
      for (const Step& step : schedule.steps) {
        // An average divides in the one step that has heard from everybody.
        if (step.kind == Step::Kind::reduce && step.target.area == Block::Area::output &&
            request.collective != Collective::scan) {
          EXPECT_EQ(step.target.peers, static_cast<std::uint32_t>(peers));
        }
      }
      job = {.plan = std::make_shared<const Plan>(schedule, request.layout(shape), slice_bytes,
                                                  network.budget_bytes_),
             .input = bytes_of(request.input).data(),
             .output = bytes_of(request.output).data(),
             .peers = static_cast<std::uint32_t>(peers)};
    }

    void pump() {
      if (executor.pump()) network.paused_.push_back(this);
    }

    bool send(int to, const FrameHeader& header, const std::byte* payload,
              std::uint64_t token) override {
      network.wires_[{rank, to}].push_back({header, payload, token});
      return header.length == 0;
    }
    void copy(cuda::Lease*, const cuda::Copy& copy, std::optional<std::uint64_t> token) override {
      network.copies_.push_back({this, copy, token.value_or(0)});
      if (!token) network.carry_out_last_copy();
    }
    void await_flag(cuda::Flag, std::uint64_t) override { FAIL(); }
    void await_stream(cuda::Lease&, std::uint64_t) override { FAIL(); }
    void on_done(std::uint64_t) override {
      done = true;
      // What makes it safe to return such a result without a vote.
      const bool may_be_early = request.collective == Collective::all_reduce ||
                                request.collective == Collective::all_gather ||
                                request.collective == Collective::barrier;
      EXPECT_TRUE(!may_be_early || network.unstarted_.empty()) << request.name();
    }
    void on_mismatch(std::uint64_t, int, const std::string& detail) override { FAIL() << detail; }
    void on_violation(int, const std::string& detail) override { FAIL() << detail; }
    void on_out_of_memory() override { FAIL(); }

    Network& network;
    Trial trial;
    int rank;
    Request request;
    Job job;
    Executor executor{*this, pool(), pool(), {}};
    bool done = false;
  };

  struct Copying {
    Rank* owner;
    cuda::Copy copy;
    std::uint64_t token;
  };

  Copying carry_out_last_copy() {
    const Copying last = copies_.back();
    copies_.pop_back();
    std::memcpy(last.copy.target, last.copy.source, last.copy.bytes);
    return last;
  }

  static SlotPool& pool() {
    static Counter bytes;
    static SlotPool shared(bytes);
    return shared;
  }

  void deliver(Wires::iterator wire) {
    const auto [from, to] = wire->first;
    const auto [header, payload, token] = wire->second.front();
    wire->second.pop_front();
    if (wire->second.empty()) wires_.erase(wire);
    Executor& executor = ranks_[to].executor;
    if (header.length > 0 && random_() % 2 == 0) {
      std::memcpy(executor.place(from, header), payload, header.length);
      executor.on_placed(from, header);
    } else {
      executor.on_frame(from, header, {payload, header.length});
    }
    if (header.length > 0) receipts_.emplace_back(from, token);
    ranks_[to].pump();
  }

  std::mt19937 random_;
  const Hierarchy* hierarchy_;
  std::size_t element_bytes_;
  /// With the lower one, only the first few waves go to a distant rank without credit.
  std::size_t budget_bytes_ = hierarchy_ != nullptr && random_() % 2 == 0 ? 128 * kib : SIZE_MAX;
  std::vector<int> ring_;
  std::deque<Rank> ranks_;
  std::vector<int> unstarted_;
  Wires wires_;
  std::vector<Copying> copies_;
  std::vector<Rank*> paused_;  ///< With work left, so that frames reach waves that have not run.
  std::vector<std::pair<int, std::uint64_t>> receipts_;
};

class Schedules : public testing::TestWithParam<Collective> {};

void check_schedule(Collective collective, int peers, Algorithm algorithm, std::mt19937& random,
                    const Hierarchy* hierarchy = nullptr) {
  const std::size_t most = collective == Collective::all_reduce ? 3000 : 200;
  for (const std::size_t count : {random() % 3, random() % 64, random() % most}) {
    const Spec spec{collective,
                    count,
                    random() % 2 == 0,
                    random() % 3 == 0,
                    static_cast<int>(random() % peers),
                    static_cast<std::uint32_t>(random() % 65536)};
    const std::size_t element_bytes = hierarchy == nullptr ? 4 : std::size_t{4} << random() % 20;
    SCOPED_TRACE(testing::Message() << "algorithm " << static_cast<int>(algorithm));
    Network whole(spec, peers, algorithm, hierarchy, element_bytes);
    const std::size_t events = whole.run(SIZE_MAX);
    ASSERT_NO_FATAL_FAILURE(whole.expect_results());
    ASSERT_NO_FATAL_FAILURE(whole.roll_back_and_expect_inputs());
    if (!spec.in_place) continue;
    Network interrupted(spec, peers, algorithm, hierarchy, element_bytes);
    interrupted.run(random() % events);
    ASSERT_NO_FATAL_FAILURE(interrupted.roll_back_and_expect_inputs());
  }
}

TEST_P(Schedules, MatchTheReferenceAndRollBackAtAnyPoint) {
  std::mt19937 random(static_cast<unsigned>(GetParam()));
  for (int peers = 1; peers <= 33; peers += sanitized ? 4 : 1) {
    for (const Algorithm algorithm : algorithms_for({.collective = GetParam()})) {
      ASSERT_NO_FATAL_FAILURE(check_schedule(GetParam(), peers, algorithm, random));
    }
  }
}

TEST_P(Schedules, DoSoAmongUnevenSitesAndHosts) {
  std::mt19937 random(static_cast<unsigned>(GetParam()));
  for (int turn = 0; turn < (sanitized ? 20 : 120); ++turn) {
    const int peers = 2 + turn % 19;
    const Hierarchy hierarchy = hierarchy_of(draw_epoch(peers, random));
    // The last one is `hierarchical`, where there is that.
    const auto algorithms = algorithms_for({.collective = GetParam(), .hierarchy = &hierarchy});
    const Algorithm algorithm =
        turn % 4 == 0 ? algorithms[random() % algorithms.size()] : algorithms.back();
    SCOPED_TRACE(turn);
    ASSERT_NO_FATAL_FAILURE(check_schedule(GetParam(), peers, algorithm, random, &hierarchy));
  }
}

INSTANTIATE_TEST_SUITE_P(, Schedules, testing::ValuesIn(all_collectives), [](const auto& entry) {
  return std::string(Request{entry.param}.name());
});

TEST(CostModel, TakesFewHopsForSmallCallsAndTheRingForLargeOnes) {
  const auto choice = [](Collective collective, int peers, std::size_t count) {
    return choose_algorithm({.collective = collective, .peers = peers, .count = count},
                            Algorithm::automatic);
  };
  EXPECT_EQ(choice(Collective::all_reduce, 4, 1), Algorithm::doubling);
  EXPECT_EQ(choice(Collective::all_reduce, 1000, 1), Algorithm::doubling);
  EXPECT_EQ(choice(Collective::all_reduce, 1000, 1 << 20), Algorithm::halving);
  EXPECT_EQ(choice(Collective::all_reduce, 8, 1 << 24), Algorithm::ring);
  EXPECT_EQ(choice(Collective::broadcast, 64, 1), Algorithm::tree);
  EXPECT_EQ(choice(Collective::broadcast, 8, 1 << 24), Algorithm::ring);
  EXPECT_EQ(choice(Collective::all_to_all, 256, 1), Algorithm::doubling);
  EXPECT_EQ(choice(Collective::all_to_all, 256, 1 << 20), Algorithm::direct);
}

TEST(StandIn, LetsSmallCallsCommitEarlyOnEveryRankAlike) {
  const auto epoch = std::make_shared<const Epoch>(Epoch{.members = {{.id = 1}, {.id = 2}}});
  // The largest part of 4-byte words with which each fits 8 KiB.
  for (const auto& [collective, most] : {std::pair{Collective::broadcast, 2048},
                                         {Collective::reduce_scatter, 1024},
                                         {Collective::all_to_all, 512}}) {
    for (const int rank : {0, 1}) {
      for (const int count : {most, most + 1}) {
        Trial trial({collective, static_cast<std::size_t>(count)}, rank, 2);
        CollectiveCall call(trial.request(), Algorithm::automatic);
        call.view = View::of(epoch, rank + 1, nullptr);
        ASSERT_TRUE(succeeds(call.request.validate(rank, 2)));
        call.choose_stand_in();
        EXPECT_EQ(call.prepare(*epoch).early, count == most) << call.name();
      }
    }
  }
}

TEST(Ring, CrossesEachHostOnce) {
  Epoch epoch;
  for (const std::uint64_t host : {7, 3, 7, 9, 3, 7}) epoch.members.push_back({.host = host});
  EXPECT_EQ(epoch.ring(), (std::vector{0, 2, 5, 1, 4, 3}));
}

}  // namespace
}  // namespace ferrule::test
