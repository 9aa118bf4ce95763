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
    blame.begin_epoch();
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

}  // namespace
}  // namespace ferrule
