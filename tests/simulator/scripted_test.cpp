// Cases that need so many faults in a row that hardly any seed finds them, played to a coordinator
// or to a peer message by message.
#include <gtest/gtest.h>

#include "collectives/calls/collective_call.h"
#include "collectives/protocol/membership.h"
#include "master/core/coordinator.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

class Scripted : public testing::Test, public CoordinatorIo {
 protected:
  static Member member(PeerId id) { return {.id = id, .timeout_ms = 1000}; }

  static EpochPtr with_members(Epoch epoch, std::initializer_list<PeerId> peers) {
    for (const PeerId peer : peers) epoch.members.push_back(member(peer));
    return std::make_shared<const Epoch>(std::move(epoch));
  }

  void deliver(ConnectionId connection, Message message) {
    coordinator_.on_message(connection, std::move(message), now_);
    coordinator_.advance(now_);
  }

  ConnectionId attach(PeerId peer, std::uint64_t attempt, const EpochPtr& epoch) {
    deliver(++last_,
            Attach{.self = member(peer), .min_peers = 2, .attempt = attempt, .epoch = epoch});
    return last_;
  }

  /// Founds a group of peers 1 and 2. Then peer 2 falls silent, while peer 1 attaches again with
  /// that count, reports and stays in touch.
  void lose_one_of_two(std::uint64_t attempt, Duration heartbeat_interval = 200ms) {
    attach(1, 1, nullptr);
    attach(2, 1, nullptr);
    ASSERT_NE(verdict_, nullptr);
    const ConnectionId survivor = attach(1, attempt, verdict_);
    deliver(survivor, EpochReport{.epoch = verdict_->id});
    for (; now_ < TimePoint(5s); now_ += heartbeat_interval) deliver(survivor, Heartbeat{});
  }

  void send(ConnectionId connection, const Message& message) override {
    if (const auto* verdict = std::get_if<Verdict>(&message)) verdict_ = verdict->epoch;
    if (std::holds_alternative<Dismissal>(message)) dismissed_.push_back(connection);
  }
  void close(ConnectionId) override {}

  TimePoint now_{};
  Coordinator coordinator_{*this, {}, 0, now_};
  ConnectionId last_ = 0;
  EpochPtr verdict_;
  std::vector<ConnectionId> dismissed_;
};

TEST_F(Scripted, HalfGoOnIfNobodyHasBeenElsewhere) {
  lose_one_of_two(2);
  EXPECT_EQ(verdict_->members.size(), 1U);
}

// Each heartbeat waits for the answer to the last, so they come a round trip apart.
TEST_F(Scripted, HalfGoOnFarFromTheMaster) {
  lose_one_of_two(2, 450ms);
  EXPECT_EQ(verdict_->members.size(), 1U);
}

TEST_F(Scripted, HalfDoNotGoOnAfterAVisitToAnotherMaster) {
  lose_one_of_two(3);
  EXPECT_EQ(verdict_->number, 1U);
}

TEST_F(Scripted, AnEvictionFromOneGroupDoesNotCountInItsNamesake) {
  lose_one_of_two(2);
  const EpochPtr namesake = with_members({.lineage = 2, .id = 2, .number = 1}, {2});
  EXPECT_TRUE(coordinator_.is_attached(attach(2, 3, namesake)));
}

TEST_F(Scripted, OnlySurvivorsHoldRanges) {
  const EpochPtr epoch = with_members({.lineage = 1, .id = 21, .number = 2}, {1, 2, 3});
  const std::array connections{attach(1, 2, epoch), attach(2, 2, epoch), attach(3, 2, epoch)};
  const auto report = [&](std::size_t rank, EpochReport::Cause cause, std::vector<Range> finished) {
    deliver(
        connections[rank],
        EpochReport{
            .epoch = epoch->id, .cause = cause, .made = 1, .progress = {{0, std::move(finished)}}});
  };
  report(0, EpochReport::Cause::asked, {{0, 10}, {30, 10}});
  report(1, EpochReport::Cause::asked, {{0, 15}});
  report(2, EpochReport::Cause::leave, {{0, 25}});
  ASSERT_NE(verdict_, nullptr);
  EXPECT_EQ(verdict_->repairs.at(0).kept,
            (std::vector<KeptRange>{{{0, 10}, 0}, {{10, 5}, 2}, {{30, 10}, 1}}))
      << "result: a range is kept that no survivor has";
}

// Two masters each died while giving their verdict, and a third meets the losing one first.
TEST_F(Scripted, OfRivalVerdictsTheOneWithAQuorumStands) {
  Epoch epoch{.lineage = 1, .id = 21, .parent = 10, .number = 2, .electorates = {{{1, 2, 3}}}};
  const EpochPtr lost = with_members(epoch, {1, 2, 3});
  epoch.id = 22;
  const EpochPtr won = with_members(epoch, {2, 3});
  attach(1, 3, lost);
  const ConnectionId second = attach(2, 3, won);
  const ConnectionId third = attach(3, 3, won);
  const ConnectionId first_again = attach(1, 4, lost);

  EXPECT_TRUE(coordinator_.is_attached(second));
  EXPECT_TRUE(coordinator_.is_attached(third));
  EXPECT_EQ(dismissed_, std::vector{first_again});
}

TEST_F(Scripted, ANewcomerDoesNotDisplaceARivalVerdict) {
  Epoch epoch{.lineage = 1, .id = 21, .parent = 10, .number = 2, .electorates = {{{1, 2, 3}}}};
  const ConnectionId first = attach(1, 3, with_members(epoch, {1, 2, 3}));
  epoch.id = 22;
  epoch.members.emplace_back(member(4)).newcomer = true;
  const ConnectionId newcomer = attach(4, 2, with_members(epoch, {1, 2, 3}));

  EXPECT_TRUE(coordinator_.is_attached(first));
  EXPECT_EQ(dismissed_, std::vector{newcomer});
}

// The two that this master cannot hear may have gone on under another.
TEST_F(Scripted, NewcomersAloneNeedAQuorum) {
  Epoch draft{.lineage = 1, .id = 21, .parent = 10, .number = 2, .electorates = {{{1}}}};
  draft.members.push_back(member(1));
  for (const PeerId peer : {2, 3, 4}) draft.members.emplace_back(member(peer)).newcomer = true;
  const EpochPtr epoch = with_members(draft, {});
  const ConnectionId voter = attach(1, 2, epoch);
  const ConnectionId first = attach(2, 2, epoch);
  coordinator_.on_closed(voter, now_);
  deliver(first, EpochReport{.epoch = epoch->id});
  for (; now_ < TimePoint(5s); now_ += 200ms) deliver(first, Heartbeat{});
  ASSERT_EQ(verdict_, nullptr) << "split brain: one newcomer of three goes on";

  const ConnectionId second = attach(3, 3, epoch);
  deliver(second, EpochReport{.epoch = epoch->id});
  for (; now_ < TimePoint(10s); now_ += 200ms) {
    for (const ConnectionId connection : {first, second}) deliver(connection, Heartbeat{});
  }
  ASSERT_NE(verdict_, nullptr);
  EXPECT_EQ(verdict_->members.size(), 2U);
}

// Peer 3 may never have had the second verdict, and have gone on with 4 and 5 under another master.
TEST_F(Scripted, UnconfirmedAncestorsStillCount) {
  const EpochPtr epoch = with_members(
      {.lineage = 1, .id = 21, .parent = 10, .number = 2, .electorates = {{{1, 2, 3, 4, 5}}}},
      {1, 2, 3});
  const std::array connections{attach(1, 2, epoch), attach(2, 2, epoch), attach(3, 2, epoch)};
  for (const ConnectionId one : connections) deliver(one, EpochReport{.epoch = epoch->id});
  ASSERT_NE(verdict_, nullptr);
  const auto heard = std::span(connections).first(2);
  for (const ConnectionId one : heard) deliver(one, EpochReport{.epoch = verdict_->id});
  for (; now_ < TimePoint(5s); now_ += 200ms) {
    for (const ConnectionId one : heard) deliver(one, Heartbeat{});
  }
  EXPECT_EQ(verdict_->number, 3U) << "split brain: two of five go on";
}

/// A peer that has just been admitted to a group of one.
class ScriptedPeer : public testing::Test, public LedgerIo, public MembershipIo {
 protected:
  ScriptedPeer() {
    membership_.join({});
    membership_.on_master_open(self_, {});
    membership_.on_master_message(
        Verdict{std::make_shared<const Epoch>(Epoch{.id = 1, .members = {self_}})}, {});
  }

  void send_master(const Message& message) override {
    heartbeats_ += std::holds_alternative<Heartbeat>(message) ? 1 : 0;
    if (const auto* report = std::get_if<EpochReport>(&message)) report_ = *report;
  }
  void release(std::uint64_t) override {}
  std::vector<Range> halt(std::uint64_t) override { return {}; }
  void send(int, const FrameHeader&) override {}
  void connect_master() override {}
  void disconnect_master() override {}
  void end_epoch(std::uint64_t, const Epoch*) override {}
  void begin_epoch(const EpochPtr&, int) override {}
  void on_out(const Error&) override {}

  const Member self_{.id = 1, .timeout_ms = 1000};
  Ledger ledger_{*this};
  Membership membership_{*this, ledger_, {.master_timeout = 1h}};
  int heartbeats_ = 0;
  EpochReport report_;
};

// A master that cannot be heard must not believe that it has a quorum.
TEST_F(ScriptedPeer, ADeafPeerFallsSilent) {
  const int before = heartbeats_;
  for (TimePoint now{}; now < TimePoint(900ms); now += 100ms) membership_.tick(now);
  ASSERT_EQ(heartbeats_, before) << "quiet master: heartbeats go on without an answer";

  membership_.on_master_message(HeartbeatReply{}, TimePoint(900ms));
  membership_.tick(TimePoint(900ms));
  EXPECT_EQ(heartbeats_, before + 1);
}

// A void call only votes, so it can commit over links that fail every real one.
TEST_F(ScriptedPeer, VoidCallsAreNoProgress) {
  const auto call = std::make_shared<CollectiveCall>(Request{}, Algorithm::automatic);
  call->refusal = Error{};
  ledger_.submit(call, {});
  membership_.on_master_message(Freeze{1}, {});
  ASSERT_EQ(report_.held, 1U);
  EXPECT_FALSE(report_.fruitful) << "progress: a void call counts as a success";
}

}  // namespace
}  // namespace ferrule
