// What counts toward giving a link up, played to `Blame` epoch by epoch.
#include "master/core/blame.h"

#include <gtest/gtest.h>

namespace ferrule {
namespace {

using namespace std::chrono_literals;

/// Ends 20 epochs by the same link, whose checks all pass. Returns whether one ended in an impasse.
bool gives_up(Duration apart, bool delivered) {
  const Epoch epoch{.id = 1,
                    .members = {{.id = 1, .timeout_ms = 1000}, {.id = 2, .timeout_ms = 1000}},
                    .first_call = 1};
  const EpochReport accuser{
      .cause = EpochReport::Cause::link_failed, .subject = 1, .delivered = delivered};
  const EpochReport other;
  const Reporter reporters[] = {{0, &accuser}, {1, &other}};
  Blame blame;
  for (TimePoint now{}; now < TimePoint(20 * apart); now += apart) {
    blame.begin_epoch(now);
    blame.hear(epoch, reporters, 1, now, now);
    blame.on_findings(0, {1, {1}});
    blame.on_findings(1, {1, {0}});
    EXPECT_LE(blame.ready_at(), now + 1s);
    Epoch next;
    const auto evict = [](const Departures& departures) {
      ADD_FAILURE() << departures.begin()->second;
      return false;
    };
    blame.rule(epoch, evict, next, now);
    if (!next.impasse.reason.empty()) return true;
  }
  return false;
}

TEST(FruitlessEpochs, InARowEndInAnImpasse) { EXPECT_TRUE(gives_up(1s, false)); }

TEST(FruitlessEpochs, AreForgottenWhenFarApart) { EXPECT_FALSE(gives_up(5s, false)); }

TEST(FruitlessEpochs, AreNoneIfMessagesArrived) { EXPECT_FALSE(gives_up(1s, true)); }

// Its links pass their checks, since the others dial them. Only its knocks are lost. With one
// bypass for each fruitless epoch, they would add up to an impasse.
TEST(FruitlessEpochs, OneIsEnoughToBypassAHostThatCannotDial) {
  Epoch epoch{.id = 1};
  for (PeerId id = 1; id <= 4; ++id) {
    epoch.members.push_back({.id = id, .host = id, .timeout_ms = 1000, .machine = id});
  }
  const EpochReport accuser{.cause = EpochReport::Cause::link_failed, .subject = 0};
  const EpochReport other;
  const Reporter reporters[] = {{0, &other}, {1, &other}, {2, &other}, {3, &accuser}};
  Blame blame;
  ASSERT_TRUE(blame.hear(epoch, reporters, 0, {}, {}));
  for (const int rank : {0, 1, 2}) blame.on_findings(rank, {1, {0, 1, 2, 3}});
  blame.on_findings(3, {1, {}});
  Epoch next = epoch;
  const auto evict = [](const Departures& departures) {
    ADD_FAILURE() << departures.begin()->second;
    return false;
  };
  blame.rule(epoch, evict, next, {});
  EXPECT_EQ(next.bypasses.size(), 3);
  for (const int rank : {0, 1, 2}) {
    const Way way = next.way_between(rank, 3);
    EXPECT_TRUE(way.is_bypass && way.dialler == rank && way.relay < 0) << rank;
  }
}

// Rank 2 dials rank 0, and the other pairs meet at the master. Rank 0 passes no check.
TEST(Culprits, AreNotProvedAtTheMasterUntilTheirLinkFailsThereToo) {
  Epoch epoch{.id = 1, .zones = {{{1, 0, 0}}, {{0, 1, 0}}, {{1, 0, 1}}}, .master_relays = true};
  for (std::uint32_t zone = 0; zone < 3; ++zone) {
    const PeerId id = zone + 1;
    epoch.members.push_back(
        {.id = id, .host = id, .timeout_ms = 1000, .machine = id, .zone = zone});
  }
  const EpochReport accuser{.cause = EpochReport::Cause::link_failed, .subject = 0};
  const EpochReport other;
  const Reporter reporters[] = {{0, &other}, {1, &other}, {2, &accuser}};
  Blame blame;
  Departures evicted;
  const auto end_epoch = [&] {
    blame.begin_epoch({});
    ASSERT_TRUE(blame.hear(epoch, reporters, 0, {}, {}));
    blame.on_findings(0, {1, {}});
    for (const int rank : {1, 2}) blame.on_findings(rank, {1, {1, 2}});
    const auto evict = [&](const Departures& departures) {
      evicted = departures;
      return true;
    };
    blame.rule(Epoch(epoch), evict, epoch, {});
  };
  end_epoch();
  EXPECT_TRUE(evicted.empty());
  EXPECT_EQ(epoch.way_between(0, 2).relay, Way::through_master);
  end_epoch();
  EXPECT_TRUE(evicted.size() == 1 && evicted.contains(0));
}

}  // namespace
}  // namespace ferrule
