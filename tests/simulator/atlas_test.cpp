// Networks of many shapes, played to `Atlas`. Each round answers all the trials that are open.
#include "master/topology/atlas.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <deque>

namespace ferrule {
namespace {

using namespace std::chrono_literals;

class Placing : public testing::Test {
 protected:
  struct Host {
    int site = 0;
    int home = 0;  ///< Unless that is 0, only the same home can dial it.
  };

  /// Peers are numbered from 1.
  Member& add(Host where, std::uint64_t host = 0) {
    hosts_.push_back(where);
    const PeerId id = hosts_.size();
    return peers_.emplace_back(Member{.id = id,
                                      .name = fmt::format("p{}", id),
                                      .address = "192.168.1.2:48149",
                                      .host = host != 0 ? host : id,
                                      .timeout_ms = 1000});
  }

  TrialResult answer(PeerId dialler, const TrialDial& trial) {
    const Host from = hosts_[dialler - 1];
    const Host to = hosts_[trial.target.id - 1];
    ++(trial.measures_rate ? probes_ : dials_);
    if ((to.home != 0 && to.home != from.home && trial.target.id != opened_) ||
        cuts_.contains(std::minmax(dialler, trial.target.id))) {
      return {.id = trial.id, .fault = "no answer"};
    }
    if (from.site == to.site) return {trial.id, lan_us_, trial.measures_rate ? 1U << 30 : 0};
    return {trial.id, 1000 + 16'000U * std::abs(from.site - to.site),
            trial.measures_rate ? 1U << 24 : 0};
  }

  /// Until nothing is left to do. Those that are ready then join the epoch.
  void admit() {
    for (TimePoint next = now_; next != never;) {
      now_ = next;
      std::vector<Atlas::Arrival> waiting;
      for (const Member& peer : peers_) {
        if (epoch_.rank_of(peer.id) < 0 && !refused_.contains(peer.id)) {
          waiting.push_back({&peer, peer.id});
        }
      }
      const auto orders = atlas_.advance(waiting, min_peers_, now_);
      refused_.insert(orders.refusals.begin(), orders.refusals.end());
      for (const auto& [line, trial] : orders.dials) atlas_.on_result(line, answer(line, trial));
      rounds_ += orders.dials.empty() ? 0 : 1;
      next = orders.dials.empty() && orders.refusals.empty() ? orders.next : now_;
    }
    if (atlas_.ready().empty()) return;
    for (const PeerId id : atlas_.ready()) epoch_.members.push_back(peers_[id - 1]);
    atlas_.chart(epoch_);
    atlas_.begin_epoch(epoch_);
    for (const Member& member : epoch_.members) atlas_.set_line(member.id, member.id);
  }

  void restart_master(bool relays) {
    atlas_ = Atlas(relays, 0, epoch_.members.empty() ? nullptr : &epoch_);
    epoch_.master_relays = relays;
    for (const Member& member : epoch_.members) atlas_.set_line(member.id, member.id);
  }

  [[nodiscard]] std::string sites() const {
    std::string text;
    for (const Member& member : epoch_.members) text += std::to_string(member.site_number);
    return text;
  }

  std::vector<Host> hosts_;
  std::deque<Member> peers_;
  std::set<std::pair<PeerId, PeerId>> cuts_;
  PeerId opened_ = 0;  // All can dial it, wherever it is.
  std::uint64_t lan_us_ = 80;
  std::size_t min_peers_ = 1;
  Atlas atlas_{false, 0};
  Epoch epoch_;
  TimePoint now_;
  std::map<PeerId, std::string> refused_;
  int dials_ = 0;
  int probes_ = 0;
  int rounds_ = 0;
};

TEST_F(Placing, ALanCostsTwoDialsForEachHostAndLeavesNoTrace) {
  for (std::uint64_t peer = 0; peer < 1024; ++peer) add({}, 1 + peer / 4);
  admit();
  EXPECT_EQ(epoch_.members.size(), 1024U);
  EXPECT_EQ(dials_, 2 * 255);
  EXPECT_EQ(probes_, 0);
  EXPECT_LE(rounds_, 4);
  EXPECT_TRUE(epoch_.zones.empty());
  EXPECT_EQ(epoch_.within_sites, Level{});
}

TEST_F(Placing, SitesAreFoundInAnyOrderAndKeptUp) {
  for (const int site : {0, 2, 0, 2, 2}) add({site});
  admit();
  EXPECT_EQ(sites(), "01011");
  EXPECT_EQ(epoch_.between_sites, (Level{32'768, 1 << 24}));
  EXPECT_EQ(epoch_.within_sites, (Level{0, 1 << 30}));

  restart_master(false);
  for (const int site : {4, 0}) add({site});
  admit();
  EXPECT_EQ(sites(), "0101120");
  EXPECT_EQ(epoch_.between_sites.round_trip_us, 65'536U);

  std::erase_if(epoch_.members, [&](const Member& one) { return hosts_[one.id - 1].site != 2; });
  atlas_.chart(epoch_);
  EXPECT_EQ(sites(), "000");
  EXPECT_EQ(epoch_.between_sites, Level{});
}

TEST_F(Placing, NeighbouringCitiesAreOneSiteBesideAnotherContinent) {
  for (const int site : {0, 1}) add({site});
  admit();
  EXPECT_EQ(sites(), "01");
  add({15});
  admit();
  EXPECT_EQ(sites(), "001");
  EXPECT_EQ(epoch_.within_sites.round_trip_us, 16'384U);
}

TEST_F(Placing, ASlowLanKeepsItsRoundTrip) {
  lan_us_ = 2048;
  for (int host = 0; host < 3; ++host) add({});
  admit();
  EXPECT_EQ(sites(), "000");
  EXPECT_EQ(epoch_.within_sites.round_trip_us, 2048U);
}

TEST_F(Placing, LabelsOverrideWhatIsMeasured) {
  add({0}).site = "a";
  add({2}).site = "a";
  add({0}).site = "b";
  admit();
  EXPECT_EQ(sites(), "001");
}

TEST_F(Placing, AFixedTopologyHasNothingMeasuredButTheWays) {
  for (const Host host : {Host{0, 1}, Host{2}}) add(host).fixed_topology = true;
  admit();
  EXPECT_EQ(sites(), "00");
  EXPECT_EQ(epoch_.within_sites, Level{});
  EXPECT_EQ(probes_, 0);
  EXPECT_FALSE(epoch_.can_dial(1, 0));
}

TEST_F(Placing, ManyHomesThatComeAtOnceNeedFewRounds) {
  restart_master(true);
  for (int home = 1; home <= 64; ++home) add({0, home});
  admit();
  EXPECT_EQ(epoch_.members.size(), 64U);
  EXPECT_EQ(epoch_.planned_way(3, 60).relay, Way::through_master);
  EXPECT_LE(rounds_, 10);
}

TEST_F(Placing, TheNearestOpenMemberRelays) {
  for (const Host host : {Host{0, 1}, Host{0, 2}, Host{5}, Host{1}, Host{0, 1}}) add(host);
  admit();
  ASSERT_EQ(epoch_.members.size(), 5U);
  EXPECT_EQ(epoch_.planned_way(0, 1).relay, 3);
  EXPECT_FALSE(epoch_.planned_way(0, 4).is_relayed());
  EXPECT_EQ(epoch_.planned_way(2, 4).dialler, 4);
}

TEST_F(Placing, ACutBetweenTwoFoundersIsNoCutBetweenTheirNeighbours) {
  min_peers_ = 3;
  cuts_ = {{1, 2}};
  for (int host = 0; host < 3; ++host) add({});
  admit();
  ASSERT_EQ(epoch_.members.size(), 3U);
  EXPECT_EQ(epoch_.planned_way(0, 1).relay, 2);
}

TEST_F(Placing, TheFounderWithoutAWayGoesEvenIfItCameFirst) {
  cuts_ = {{1, 2}, {1, 3}};
  for (int host = 0; host < 3; ++host) add({});
  admit();
  EXPECT_EQ(epoch_.members.size(), 2U);
  ASSERT_EQ(refused_.size(), 1U);
  EXPECT_NE(refused_.at(1).find("port 48149 of p1"), std::string::npos);
}

TEST_F(Placing, OneOpenedPortOnALanIsFoundAndServesAsTheRelay) {
  for (int host = 0; host < 9; ++host) add({0, 1});
  opened_ = 6;
  admit();
  ASSERT_TRUE(epoch_.zones.empty());
  add({2, 2});
  admit();
  ASSERT_EQ(sites(), "0000000001");
  for (int rank = 0; rank < 9; ++rank) {
    EXPECT_EQ(epoch_.planned_way(rank, 9).relay, rank == 5 ? Way::direct : 5) << rank;
  }
}

TEST_F(Placing, TwoClosedHostsOfFoundersAreAllTold) {
  min_peers_ = 8;
  for (int peer = 0; peer < 8; ++peer) add({0, 1 + peer % 2}, 100 + peer % 2);
  admit();
  EXPECT_EQ(refused_.size(), 8U);
}

TEST_F(Placing, MembersAreMarkedForTheRelaysThatTheyNeedWhenTheyAreCharted) {
  for (const Host host : {Host{}, Host{}, Host{0, 1}, Host{0, 2}}) add(host);
  admit();
  const auto marks = [&] {
    std::string text;
    for (const Member& member : epoch_.members) text += member.needs_relay ? 'r' : '-';
    return text;
  };
  EXPECT_EQ(marks(), "--rr");
  atlas_.on_moved(epoch_.members[1]);
  atlas_.write_zones(epoch_);
  EXPECT_EQ(marks(), "--rr");
}

TEST_F(Placing, AMemberThatMovesDialsWhomItCanAndIsDialledByTheRest) {
  for (const Host host : {Host{}, Host{}, Host{0, 1}}) add(host);
  admit();
  atlas_.on_moved(epoch_.members[1]);
  atlas_.write_zones(epoch_);
  EXPECT_EQ(epoch_.planned_way(0, 1).dialler, 1);
  EXPECT_EQ(epoch_.planned_way(1, 2).dialler, 2);
  EXPECT_FALSE(epoch_.planned_way(1, 2).is_relayed());
}

}  // namespace
}  // namespace ferrule
