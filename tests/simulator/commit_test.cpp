// The worked example of docs/protocol.md, on the production ledgers and `settle`.
#include <gtest/gtest.h>

#include <deque>

#include "collectives/protocol/ledger.h"
#include "master/core/settlement.h"
#include "tests/simulator/model_call.h"

namespace ferrule::simulator {
namespace {

class DeathOfRankThree : public testing::TestWithParam<OnPeerLoss> {
 protected:
  struct Rank final : LedgerIo {
    void release(std::uint64_t) override {}
    std::vector<Range> halt(std::uint64_t) override { return {}; }
    void send(int to, const FrameHeader& vote) override { outbox.emplace_back(to, vote); }

    Ledger ledger{*this};
    std::deque<std::pair<int, FrameHeader>> outbox;
    std::map<std::uint64_t, std::shared_ptr<ModelCall>> calls;
  };

  DeathOfRankThree() {
    for (int rank = 0; rank < 4; ++rank) {
      ranks_[rank].ledger.adopt(first_, rank, {});
      make(rank, 7);
    }
  }

  void make(int rank, std::uint64_t number) {
    const auto call = ranks_[rank].calls[number] = std::make_shared<ModelCall>();
    call->arguments.large = true;
    call->policy = {GetParam(), first_.get()};
    call->on_start = [](ModelCall& started) { ++started.attempts; };
    call->on_finish = [](ModelCall&) {};
    ranks_[rank].ledger.submit(call, {});
  }

  /// Delivers all votes but those that rank 3 casts after round 0.
  void deliver_votes() {
    for (int round = 0; round < 2; ++round) {
      for (int from = 0; from < 4; ++from) {
        for (const auto& [to, vote] : std::exchange(ranks_[from].outbox, {})) {
          if (from != 3 || vote.wave == 0) ranks_[to].ledger.on_frame(from, vote, {});
        }
      }
    }
  }

  /// Returns the first call of the next epoch.
  std::uint64_t recover() {
    std::vector<Reporter> reporters;
    for (int rank = 0; rank < 3; ++rank) {
      ranks_[rank].ledger.freeze(EpochReport::Cause::asked);
      reports_[rank] = ranks_[rank].ledger.epoch_report();
      reporters.push_back({rank, &reports_[rank]});
    }
    const auto next =
        std::make_shared<const Epoch>(Epoch{.roster = 2,
                                            .members = {{1}, {2}, {3}},
                                            .first_call = settle(*first_, reporters).first_call});
    for (int rank = 0; rank < 3; ++rank) ranks_[rank].ledger.adopt(next, rank, {});
    return next->first_call;
  }

  /// The call did not commit in the first epoch, in which it had that many attempts.
  static void expect_policy_applied(const ModelCall& call, int attempts) {
    const bool retries = GetParam() == OnPeerLoss::retry;
    EXPECT_EQ(call.attempts, attempts + retries);
    ASSERT_EQ(call.outcome.has_value(), !retries);
    EXPECT_TRUE(retries || (!*call.outcome && call.outcome->error().code == ErrorCode::peer_lost));
  }

  const EpochPtr first_ = std::make_shared<const Epoch>(
      Epoch{.roster = 1, .members = {{1}, {2}, {3}, {4}}, .first_call = 7});
  std::array<Rank, 4> ranks_;
  std::array<EpochReport, 3> reports_;
};

TEST_P(DeathOfRankThree, BetweenTwoVotesTheCallCommitsWithAllFour) {
  for (Rank& rank : ranks_) rank.ledger.on_held(7, {});
  deliver_votes();
  for (const int rank : {0, 1, 2}) EXPECT_EQ(ranks_[rank].calls[7]->outcome.has_value(), rank != 1);
  make(0, 8);
  make(2, 8);

  EXPECT_EQ(recover(), 8U);
  make(1, 8);
  for (const int rank : {0, 1, 2}) {
    EXPECT_EQ(reports_[rank].held, 8U);
    EXPECT_EQ(reports_[rank].made, rank == 1 ? 8U : 9U);
    const ModelCall& call = *ranks_[rank].calls[7];
    EXPECT_TRUE(call.outcome && *call.outcome);
    EXPECT_EQ(call.learned, first_);
    EXPECT_EQ(call.attempts, 1);
    expect_policy_applied(*ranks_[rank].calls[8], rank == 1 ? 0 : 1);
  }
}

TEST_P(DeathOfRankThree, BeforeItsLastSliceTheCallCommitsNowhere) {
  for (const int rank : {1, 2, 3}) ranks_[rank].ledger.on_held(7, {});
  deliver_votes();

  EXPECT_EQ(recover(), 7U);
  for (const int rank : {0, 1, 2}) expect_policy_applied(*ranks_[rank].calls[7], 1);
}

INSTANTIATE_TEST_SUITE_P(, DeathOfRankThree, testing::Values(OnPeerLoss::fail, OnPeerLoss::retry),
                         [](const auto& entry) { return entry.index == 0 ? "fail" : "retry"; });

}  // namespace
}  // namespace ferrule::simulator
