// What schedules, the cost model and the votes make of an epoch's topology. No sockets.
#include <gtest/gtest.h>

#include <deque>
#include <numeric>
#include <set>

#include "collectives/calls/epoch_hierarchy.h"
#include "collectives/executor/plan.h"
#include "collectives/protocol/voting.h"
#include "tests/support/landscape.h"

namespace ferrule::test {
namespace {

/// The schedules of all ranks for one call on float32.
class Itinerary {
 public:
  Itinerary(Epoch own_epoch, Shape shape, Algorithm preferred = Algorithm::automatic)
      : epoch(std::move(own_epoch)) {
    const Hierarchy hierarchy = hierarchy_of(epoch);
    const std::vector<int> ring = epoch.ring();
    shape.peers = static_cast<int>(ring.size());
    shape.ring = ring;
    shape.hierarchy = &hierarchy;
    algorithm = choose_algorithm(shape, preferred);
    for (shape.rank = 0; shape.rank < shape.peers; ++shape.rank) {
      schedules.push_back(make_schedule(shape, algorithm));
    }
  }

  /// Calls `visit` with the sender and the step of every send.
  void for_each_send(const auto& visit) const {
    for (int rank = 0; rank < std::ssize(schedules); ++rank) {
      for (const Step& step : schedules[rank].steps) {
        if (step.kind == Step::Kind::send) visit(rank, step);
      }
    }
  }

  /// The elements that leave each site, or each host.
  template <class Unit>
  [[nodiscard]] std::vector<std::size_t> leaving(Unit Member::*unit) const {
    std::map<Unit, std::size_t> counts;
    for_each_send([&](int rank, const Step& step) {
      const Unit from = epoch.members[rank].*unit;
      counts[from] += from == epoch.members[step.rank].*unit ? 0 : step.left.count;
    });
    std::vector<std::size_t> result;
    result.reserve(counts.size());
    for (const auto& entry : counts) result.push_back(entry.second);
    return result;
  }

  /// The most crossings between sites on any chain of steps.
  [[nodiscard]] int crossings() const {
    std::vector<std::size_t> done(schedules.size());
    std::vector<std::map<Location, int>> depths(schedules.size());
    std::map<std::pair<int, int>, std::deque<int>> wires;
    int most = 0;
    const auto perform = [&](int rank, const Step& step) {
      const auto depth_of = [&](const Block& block) -> int& {
        return depths[rank][Layout{}.locate(block)];
      };
      if (step.kind == Step::Kind::send) {
        const bool crosses =
            epoch.members[rank].site_number != epoch.members[step.rank].site_number;
        wires[{rank, step.rank}].push_back(depth_of(step.left) + (crosses ? 1 : 0));
      } else if (step.kind == Step::Kind::receive) {
        std::deque<int>& wire = wires[{step.rank, rank}];
        if (wire.empty()) return false;
        most = std::max(most, depth_of(step.target) = wire.front());
        wire.pop_front();
      } else {
        depth_of(step.target) = std::max(depth_of(step.left), depth_of(step.right));
      }
      return true;
    };
    for (bool progress = true; std::exchange(progress, false);) {
      for (int rank = 0; rank < std::ssize(schedules); ++rank) {
        const std::vector<Step>& steps = schedules[rank].steps;
        for (; done[rank] < steps.size() && perform(rank, steps[done[rank]]); ++done[rank]) {
          progress = true;
        }
      }
    }
    for (std::size_t rank = 0; rank < done.size(); ++rank) {
      EXPECT_EQ(done[rank], schedules[rank].steps.size());
    }
    return most;
  }

  Epoch epoch;
  Algorithm algorithm;
  std::vector<Schedule> schedules;
};

using Counts = std::vector<std::size_t>;

/// It divides evenly into all the shares that these tests make.
constexpr std::size_t many = std::size_t{9} << 20;

std::size_t sum_of(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), std::size_t{0});
}

TEST(Hierarchy, AnAllReduceTakesEachElementOutOfASiteOnce) {
  for (const Level& level : {slow_wan, fast_wan}) {
    for (const int ranks_per_host : {1, 2}) {
      const Itinerary two(epoch_of_sites({4, 3}, level, ranks_per_host), {.count = many});
      EXPECT_EQ(two.leaving(&Member::site_number), Counts(2, many));
      EXPECT_EQ(two.crossings(), 1);
      // Two thirds as partial results, and its own third as a result to two others.
      const Itinerary three(epoch_of_sites({4, 2, 1}, level, ranks_per_host), {.count = many},
                            Algorithm::hierarchical);
      EXPECT_EQ(three.leaving(&Member::site_number), Counts(3, many / 3 * 4));
      EXPECT_EQ(three.crossings(), 2);
    }
  }
}

TEST(Hierarchy, TheHostsOfOneSiteAreTreatedAsSitesAre) {
  const Itinerary call(epoch_of_sites({8}, {}, 4), {.count = many});
  EXPECT_EQ(call.algorithm, Algorithm::hierarchical);
  EXPECT_EQ(call.leaving(&Member::host), Counts(2, many));
}

TEST(Hierarchy, EveryPartAndEveryBroadcastReachesEachOtherSiteAndHostOnce) {
  const Epoch epoch = epoch_of_sites({5, 2, 1}, slow_wan, 2);
  const std::size_t hosts = 5;
  for (const auto& [collective, trees] : {std::pair{Collective::all_gather, 8U},
                                          {Collective::reduce_scatter, 8U},
                                          {Collective::broadcast, 1U},
                                          {Collective::reduce, 1U}}) {
    for (const std::size_t count : {std::size_t{10}, many}) {
      const Itinerary call(epoch, {.collective = collective, .root = 5, .count = count},
                           Algorithm::hierarchical);
      EXPECT_EQ(sum_of(call.leaving(&Member::site_number)), 2 * trees * count);
      EXPECT_EQ(sum_of(call.leaving(&Member::host)), (hosts - 1) * trees * count);
    }
  }
}

TEST(Hierarchy, SmallCallsCrossOnce) {
  for (const std::vector<int>& sizes : {std::vector{4, 4}, {5, 2, 1}, {1, 1}, {1, 1, 1, 1, 1}}) {
    for (const Collective collective : {Collective::all_reduce, Collective::barrier,
                                        Collective::all_gather, Collective::reduce_scatter}) {
      const std::size_t count = collective == Collective::barrier ? 0 : 1;
      const Shape shape{.collective = collective, .count = count};
      EXPECT_EQ(Itinerary(epoch_of_sites(sizes, slow_wan), shape).crossings(), 1);
    }
  }
}

TEST(Hierarchy, ASlowLinkCarriesOnePairsConnectionsAndAFastOneSeveral) {
  for (const Collective collective : {Collective::all_reduce, Collective::all_gather}) {
    for (const auto& [level, expected] : {std::pair{slow_wan, 1U}, {fast_wan, 4U}}) {
      const Itinerary call(epoch_of_sites({4, 4}, level),
                           {.collective = collective, .count = many});
      std::set<std::pair<int, int>> pairs;
      call.for_each_send([&](int rank, const Step& step) {
        if (step.is_distant) pairs.insert(std::minmax(rank, step.rank));
      });
      EXPECT_EQ(pairs.size(), expected);
    }
  }
}

TEST(Hierarchy, AnAllReduceLeavesPairsAloneThatNeedARelay) {
  for (const std::vector<int>& sizes : {std::vector{1, 1, 1}, {2, 2, 1}}) {
    Epoch epoch = epoch_of_sites(sizes, slow_wan);
    close_ports(epoch, {0, 1});
    for (const std::size_t count : {std::size_t{1}, many}) {
      Itinerary(epoch, {.count = count}).for_each_send([&](int rank, const Step& step) {
        EXPECT_TRUE(epoch.can_dial(rank, step.rank) || epoch.can_dial(step.rank, rank));
      });
    }
  }
}

TEST(Hierarchy, StaysAsItIsWhenAMemberMovesBehindARouter) {
  Epoch epoch = epoch_of_sites({2, 2, 1}, slow_wan);
  close_ports(epoch, {0});
  Epoch moved = epoch;
  close_ports(moved, {0, 4});
  for (Member& member : moved.members) member.needs_relay = false;
  const auto sends_in = [](const Epoch& which) {
    std::vector<std::tuple<int, int, std::size_t>> sends;
    Itinerary(which, {.count = many}).for_each_send([&](int rank, const Step& step) {
      sends.emplace_back(rank, step.rank, step.left.count);
    });
    return sends;
  };
  EXPECT_EQ(sends_in(moved), sends_in(epoch));
}

TEST(Hierarchy, BetweenSitesNoPartialResultIsEncodedWithinASite) {
  const Shape shape{.collective = Collective::reduce_scatter,
                    .count = many,
                    .quantized = true,
                    .only_between_sites = true};
  for (const Algorithm algorithm : {Algorithm::hierarchical, Algorithm::ring, Algorithm::direct}) {
    Itinerary(epoch_of_sites({3, 2, 2}, slow_wan), shape, algorithm)
        .for_each_send([](int, const Step& step) {
          EXPECT_EQ(step.left.form == Form::wire, step.is_distant);
        });
  }
}

TEST(Hierarchy, ASparseBlockIsEncodedOnceAndReachesEachOtherSiteOnce) {
  for (const bool between_sites : {false, true}) {
    const Itinerary call(epoch_of_sites({3, 2, 2}, slow_wan),
                         {.count = many,
                          .quantized = true,
                          .only_between_sites = between_sites,
                          .sparsity = simd::Sparsity::of(0.03, 2)});
    const std::size_t sources = between_sites ? 3 : 7;
    std::size_t crossed = 0;
    call.for_each_send([&](int, const Step& step) {
      EXPECT_TRUE(!step.is_distant || step.left.form == Form::wire);
      crossed += step.is_distant ? step.left.count : 0;
    });
    EXPECT_EQ(crossed, 2 * sources * many);
    std::size_t encoded = 0;
    for (const Schedule& schedule : call.schedules) {
      for (const Step& step : schedule.steps) {
        const bool encodes = step.kind != Step::Kind::receive && step.target.form == Form::wire;
        encoded += encodes ? step.target.count : 0;
      }
    }
    EXPECT_EQ(encoded, sources * many);
  }
}

/// A peer takes 64 MiB ahead of its own calls, from a window of 32 of them.
TEST(Hierarchy, NoCallSendsALatePeerMoreThanItsShareWithoutCredit) {
  std::mt19937 random(1);
  for (int turn = 0; turn < 400; ++turn) {
    Epoch epoch = turn % 5 == 0 ? epoch_of_sites({12, 1, 1, 1, 1, 1, 1, 1, 1, 1}, slow_wan)
                                : draw_epoch(2 + turn % 31, random);
    if (turn % 2 == 0) epoch.within_sites.round_trip_us = 2000;
    const auto collective = static_cast<Collective>(turn % 11);
    const auto algorithm =
        turn % 3 == 0 ? static_cast<Algorithm>(random() % 6) : Algorithm::hierarchical;
    const std::size_t count = collective == Collective::barrier ? 0 : 1024 << random() % 12;
    const bool is_sparse = collective == Collective::all_reduce && turn % 4 == 0;
    const auto sparsity = simd::Sparsity::of(is_sparse ? 0.5 : 0, 8);
    const Itinerary call(
        epoch,
        {.collective = collective, .count = count, .quantized = is_sparse, .sparsity = sparsity},
        algorithm);
    for (const Schedule& schedule : call.schedules) {
      const Plan plan(schedule, {.type = DataType::float32, .sparsity = sparsity});
      std::size_t bytes = 0;
      for (const Plan::Node& node : plan.nodes) {
        const Block& block = node.step.target;
        // The result of an all-reduce cannot come before this peer has given its input.
        const bool is_result =
            collective == Collective::all_reduce && block.area == Block::Area::output;
        if (node.step.kind != Step::Kind::receive || is_result) continue;
        bytes += plan.bytes_of(block, std::min(block.count, node.eager_waves * plan.slice_count));
      }
      ASSERT_LT(bytes, 15 * mib / 8) << "turn " << turn;
    }
  }
}

Algorithm choice_in(const Epoch& epoch, Collective collective, std::size_t count) {
  const Hierarchy hierarchy = hierarchy_of(epoch);
  return choose_algorithm({.collective = collective,
                           .peers = static_cast<int>(epoch.members.size()),
                           .count = count,
                           .hierarchy = &hierarchy},
                          Algorithm::automatic);
}

TEST(CostModel, ChoosesOnOneHostAndOnAPlainLanAsIfItKnewNoTopology) {
  for (const int peers : {1, 2, 3, 8, 50}) {
    for (const int ranks_per_host : {1, peers}) {
      Epoch epoch = epoch_of_sites({peers}, {}, ranks_per_host);
      epoch.within_sites.bytes_per_second = 125'000'000;
      for (int kind = 0; kind <= static_cast<int>(Collective::exclusive_scan); ++kind) {
        const auto collective = static_cast<Collective>(kind);
        for (std::size_t count = 1; count < std::size_t{1} << 40; count *= 3) {
          ASSERT_EQ(choice_in(epoch, collective, count),
                    choose_algorithm({.collective = collective, .peers = peers, .count = count},
                                     Algorithm::automatic));
        }
      }
    }
  }
}

TEST(CostModel, TakesFewCrossingsAndFewPartnersAmongManyDistantPeers) {
  const Epoch epoch = epoch_of_sites(std::vector(64, 1), {50'000, 212'000'000});
  EXPECT_EQ(choice_in(epoch, Collective::all_reduce, 64 << 20), Algorithm::halving);
  EXPECT_EQ(choice_in(epoch, Collective::all_reduce, 1), Algorithm::doubling);
  EXPECT_EQ(choice_in(epoch_of_sites({64}, {}), Collective::all_reduce, 64 << 20), Algorithm::ring);
}

TEST(CostModel, CrossesLittleEvenWithTheLargestGroupAndBuffers) {
  Epoch epoch = epoch_of_sites({2048, 2047, 1}, {50'000, 1'000'000});
  close_ports(epoch, {2, 3});
  for (std::size_t count = 1 << 20; count <= std::size_t{1} << 31; count += count / 4) {
    const Algorithm choice = choice_in(epoch, Collective::all_gather, count);
    ASSERT_TRUE(choice == Algorithm::hierarchical || choice == Algorithm::ring) << count;
  }
}

/// Runs the votes with one rank holding back. Gives the crossings before each rank's commit, or -1.
std::vector<int> crossings_to_commit(const Epoch& epoch, int absent) {
  struct Voter {
    Voting voting;
    std::size_t cast = 0;
    Voting::Votes heard = 0;
    std::array<int, 64> depths{};

    [[nodiscard]] int depth_of(Voting::Votes votes) const {
      int most = 0;
      for (; votes != 0; votes &= votes - 1) most = std::max(most, depths[std::countr_zero(votes)]);
      return most;
    }
  };
  std::vector<Voter> voters;
  std::vector<int> due;
  for (int rank = 0; rank < std::ssize(epoch.members); ++rank) {
    voters.push_back({Voting::of(epoch, rank)});
    due.push_back(rank);
  }
  while (!due.empty()) {
    const int rank = due.back();
    due.pop_back();
    Voter& voter = voters[rank];
    for (; rank != absent && voter.cast < voter.voting.casts.size(); ++voter.cast) {
      const auto [after, to, number] = voter.voting.casts[voter.cast];
      if ((after & ~voter.heard) != 0) break;
      EXPECT_TRUE(voters[to].voting.awaits(number) && (voters[to].heard >> number & 1) == 0);
      voters[to].heard |= Voting::Votes{1} << number;
      voters[to].depths.at(number) = voter.depth_of(after) + (epoch.members[rank].site_number !=
                                                              epoch.members[to].site_number);
      due.push_back(to);
    }
  }
  std::vector<int> result;
  for (int rank = 0; const Voter& voter : voters) {
    const bool commits = rank++ != absent && voter.heard == voter.voting.awaited;
    result.push_back(commits ? voter.depth_of(voter.heard) : -1);
  }
  return result;
}

TEST(Voting, NobodyCommitsWhileOneRankLacksTheResultAndOtherwiseAllDo) {
  std::mt19937 random(1);
  for (int peers = 1; peers <= 70; ++peers) {
    const Epoch epoch = peers % 10 == 0 ? epoch_of_sites(std::vector(peers / 2, 2), slow_wan)
                                        : draw_epoch(peers, random);
    const int crossings = epoch.sites() == 1 ? 0 : epoch.sites() <= 16 ? 1 : 2;
    EXPECT_EQ(crossings_to_commit(epoch, -1), std::vector(peers, crossings));
    for (int absent = 0; absent < peers; ++absent) {
      ASSERT_EQ(crossings_to_commit(epoch, absent), std::vector(peers, -1));
    }
  }
}

TEST(Voting, ASiteSpeaksThroughAMemberThatNeedsNoRelay) {
  Epoch epoch = epoch_of_sites({2, 2, 1}, slow_wan);
  close_ports(epoch, {0, 1, 2});
  for (int rank = 0; rank < std::ssize(epoch.members); ++rank) {
    for (const Voting::Cast& cast : Voting::of(epoch, rank).casts) {
      EXPECT_TRUE(epoch.can_dial(rank, cast.rank) || epoch.can_dial(cast.rank, rank));
    }
  }
}

TEST(Voting, HasNumbersEnoughForTheLargestGroup) {
  const Epoch epoch = epoch_of_sites(std::vector(max_peers, 1), slow_wan);
  EXPECT_EQ(crossings_to_commit(epoch, -1), std::vector(max_peers, 3));
}

}  // namespace
}  // namespace ferrule::test
