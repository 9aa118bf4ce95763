// Real peers that `site` labels divide into uneven sites.
#include <cmath>
#include <cstring>
#include <deque>

#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

/// One letter for each rank. The topology is fixed, so that the sites count as distant.
void divide_into_sites(Cluster& cluster, std::string_view labels,
                       Algorithm algorithm = Algorithm::hierarchical) {
  cluster.options.algorithm = algorithm;
  cluster.options.topology = TopologyMode::fixed;
  cluster.adjust = [labels, earlier = cluster.adjust](int index, JoinOptions& options) {
    if (earlier) earlier(index, options);
    options.site = labels.substr(index, 1);
  };
}

/// The bytes that all ranks of the site have sent to other sites.
std::uint64_t bytes_leaving_site(Communicator& comm, std::string_view labels) {
  std::array<std::uint64_t, 3> by_site{};
  for (const Flow& flow : comm.flows()) {
    if (flow.peer.site.front() == labels[comm.rank()]) continue;
    by_site.at(labels[comm.rank()] - 'a') += flow.samples.back().bytes_sent;
  }
  comm.all_reduce(borrow_mut(by_site), Op::sum).wait().value();
  return by_site.at(labels[comm.rank()] - 'a');
}

/// Within 1 of 0.
std::vector<float> wavy_floats(std::size_t count, int rank) {
  std::vector<float> values(count);
  for (std::size_t at = 0; at < count; ++at) {
    values[at] = static_cast<float>((at * (2 * rank + 3) + 131 * rank) % 2001) / 1000 - 1;
  }
  return values;
}

void expect_as_on_rank_0(Communicator& comm, const std::vector<float>& own) {
  std::vector<float> theirs = own;
  comm.broadcast(borrow_mut(theirs), 0).wait().value();
  EXPECT_TRUE(theirs == own);
}

TEST(Sites, EveryCollectiveMatchesTheReference) {
  for (const std::string_view labels : {"abab", "abcaba"}) {
    Cluster cluster;
    cluster.options.reactors = labels.size() == 4 ? 2 : 1;
    // A bundle acknowledges its slices, as one over a long link does.
    cluster.options.transport = labels.size() == 4 ? Transport::tcp : Transport::automatic;
    cluster.options.streams = 2;
    divide_into_sites(cluster, labels,
                      labels.size() == 4 ? Algorithm::automatic : Algorithm::hierarchical);
    cluster.spawn_group(static_cast<int>(labels.size()), [](Communicator& comm) {
      std::uint32_t seed = 0;
      for (const Collective collective : all_collectives) {
        for (const std::size_t count : {0, 1, 3000, 300'001}) {
          ++seed;
          const int root = static_cast<int>(seed) % comm.size();
          Trial trial({collective, count, seed % 3 != 0, seed % 5 == 0, root, seed}, comm);
          ASSERT_TRUE(succeeds(trial.submit(comm).wait()));
          ASSERT_TRUE(trial.has_result());
        }
      }
    });
  }
}

TEST(Sites, OnDefaultsTheBufferLeavesEachOfTwoSitesOnce) {
  constexpr std::string_view labels = "ababa";
  Cluster cluster;
  cluster.options.transport = Transport::tcp;
  divide_into_sites(cluster, labels, Algorithm::automatic);
  cluster.spawn_group(5, [&](Communicator& comm) {
    constexpr std::size_t count = 2'000'000;
    Trial trial({.count = count}, comm);
    ASSERT_TRUE(succeeds(trial.submit(comm).wait()));
    EXPECT_TRUE(trial.has_result());
    std::uint64_t bytes = 0;
    eventually([&] {
      bytes = bytes_leaving_site(comm, labels);
      int least = bytes >= 4 * count;
      comm.all_reduce(borrow_mut(&least, 1), Op::min).wait().value();
      return least == 1;
    });
    EXPECT_LT(bytes, 4 * count * 11 / 10);
  });
}

TEST(Sites, AWindowOfCallsMayRunAheadOfALatePeer) {
  enum { ahead };
  Cluster cluster;
  divide_into_sites(cluster, "ab", Algorithm::automatic);
  cluster.spawn_group(2, [&](Communicator& comm) {
    std::deque<Trial> trials;
    std::deque<Pending> pending;
    if (comm.rank() == 1) cluster.await_flag(ahead);
    for (std::uint32_t seed = 0; seed < 34; ++seed) {
      pending.push_back(
          trials.emplace_back(Spec{.count = 400'000, .seed = seed}, comm).submit(comm));
    }
    if (comm.rank() == 0) {
      eventually([&] { return comm.statistics().bytes_sent.front() >= 1 << 20; });
      cluster.flags[ahead] = 1;
    }
    for (std::size_t index = 0; index < trials.size(); ++index) {
      EXPECT_TRUE(succeeds(std::move(pending[index]).wait()));
      EXPECT_TRUE(trials[index].has_result());
    }
  });
}

struct SiteLoss {
  std::string name;
  std::string_view labels;  ///< The last rank dies.
};

class SiteLosses : public testing::TestWithParam<SiteLoss> {
 protected:
  static constexpr std::size_t count = 8'000'000;

  /// The last rank's links stall in the middle of the first large call, and it is killed then.
  void run(const std::function<void(Communicator&)>& body) {
    const auto size = static_cast<int>(GetParam().labels.size());
    Cluster cluster;
    cluster.options.transport = Transport::tcp;
    const Middlebox middlebox(cluster, size - 1, {Middlebox::Fault::stall, 20 << 20, true});
    divide_into_sites(cluster, GetParam().labels);
    const auto peers = cluster.spawn_group(size, body);
    cluster.await_flag(0);
    cluster.kill(peers.back());
  }

  /// Of the inputs `rank + 1`.
  static float mean_of(std::size_t peers) { return static_cast<float>(peers + 1) / 2; }
};

TEST_P(SiteLosses, AFailedCallRestoresItsInput) {
  run([](Communicator& comm) {
    Trial trial({.count = count}, comm);
    EXPECT_TRUE(fails(trial.submit(comm).wait(), ErrorCode::peer_lost));
    EXPECT_TRUE(trial.has_input());
    expect_working(comm);
  });
}

TEST_P(SiteLosses, RetryRunsAmongTheSurvivors) {
  run([](Communicator& comm) {
    const auto survivors = static_cast<std::size_t>(comm.size() - 1);
    std::vector<float> data(count, static_cast<float>(comm.rank() + 1));
    const Report report = comm.all_reduce(borrow_mut(data), Op::avg, retry).wait().value();
    EXPECT_EQ(report.peers(), survivors);
    EXPECT_EQ(report.attempts, 2U);
    EXPECT_EQ(std::count(data.begin(), data.end(), mean_of(survivors)), std::ssize(data));
  });
}

TEST_P(SiteLosses, ResumeAveragesEachRangeOverItsContributors) {
  run([](Communicator& comm) {
    std::vector<float> data(count, static_cast<float>(comm.rank() + 1));
    const Report report =
        comm.all_reduce(borrow_mut(data), Op::avg, {OnPeerLoss::resume}).wait().value();
    EXPECT_EQ(report.attempts, 2U);
    std::size_t covered = 0;
    for (const ReducedRange& range : report.ranges) {
      ASSERT_EQ(range.offset, covered);
      const float* first = &data[range.offset];
      EXPECT_EQ(std::count(first, first + range.count, mean_of(range.contributors->size())),
                static_cast<std::ptrdiff_t>(range.count));
      covered += range.count;
    }
    EXPECT_EQ(covered, count);
    expect_as_on_rank_0(comm, data);
  });
}

INSTANTIATE_TEST_SUITE_P(, SiteLosses,
                         testing::Values(SiteLoss{"a_member_of_a_site", "abab"},
                                         SiteLoss{"one_of_two_sites", "aab"},
                                         SiteLoss{"one_of_three_sites", "ababc"}),
                         [](const auto& entry) { return entry.param.name; });

constexpr Quantization int8_between_sites{.codec = Codec::int8, .between_sites = true};

TEST(BetweenSites, WhatCancelsWithinASiteLeavesNoError) {
  for (const auto& [labels, algorithm] :
       {std::pair{"abab", Algorithm::automatic}, {"abcabc", Algorithm::hierarchical}}) {
    Cluster cluster;
    divide_into_sites(cluster, labels, algorithm);
    cluster.spawn_group(static_cast<int>(std::strlen(labels)), [](Communicator& comm) {
      // The two ranks of a site have large values that add up to 1, which encodes exactly.
      const int sites = comm.size() / 2;
      std::vector<float> input = wavy_floats(600'000, comm.rank() % sites);
      for (float& value : input) value = std::round(value * 1000);
      for (float& value : input) value = comm.rank() < sites ? value : 1 - value;
      const auto is_exact = [&](const Quantization& quantize, std::size_t count) {
        std::vector<float> sums(count);
        const CallOptions options{.quantize = quantize};
        (count == input.size()
             ? comm.all_reduce(borrow(input), borrow_mut(sums), Op::sum, options)
             : comm.reduce_scatter(borrow(input), borrow_mut(sums), Op::sum, options))
            .wait()
            .value();
        return sums == std::vector(count, static_cast<float>(sites));
      };
      EXPECT_TRUE(is_exact(int8_between_sites, input.size()));
      EXPECT_TRUE(is_exact(int8_between_sites, input.size() / comm.size()));
      EXPECT_FALSE(is_exact({Codec::int8}, input.size()));
    });
  }
}

TEST(BetweenSites, ErrorFeedbackLosesNothingAndAllGetTheSameBits) {
  for (const auto& [labels, algorithm] : {std::pair{"aba", Algorithm::hierarchical},
                                          {"abca", Algorithm::hierarchical},
                                          {"abab", Algorithm::ring}}) {
    Cluster cluster;
    divide_into_sites(cluster, labels, algorithm);
    cluster.spawn_group(static_cast<int>(std::strlen(labels)), [](Communicator& comm) {
      for (const std::size_t count : {300, 2'500'000}) {
        const std::vector<float> input = wavy_floats(count, comm.rank());
        std::vector<float> residual(count);
        std::vector<float> output(count);
        std::vector<double> missing(count);  // Of the sums, as this peer's share of it.
        const CallOptions options{.quantize = {Codec::int4, {}, borrow_mut(residual), true}};
        for (int call = 0; call < 3; ++call) {
          comm.all_reduce(borrow(input), borrow_mut(output), Op::avg, options).wait().value();
          for (std::size_t at = 0; at < count; ++at) missing[at] += input[at] - output[at];
        }
        expect_as_on_rank_0(comm, output);
        for (std::size_t at = 0; at < count; ++at) missing[at] -= residual[at];
        comm.all_reduce(borrow_mut(missing), Op::sum).wait().value();
        EXPECT_TRUE(std::all_of(missing.begin(), missing.end(),
                                [](double lost) { return std::abs(lost) < 1e-4; }));
        comm.all_reduce(borrow_mut(residual), Op::max).wait().value();
        EXPECT_GT(*std::max_element(residual.begin(), residual.end()), 1e-3);
      }
    });
  }
}

TEST(BetweenSites, EncodesNothingInOneSiteAndMustBeAskedForByAll) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    std::vector<float> plain = wavy_floats(50'000, comm.rank());
    std::vector<float> data = plain;
    comm.all_reduce(borrow_mut(plain), Op::sum).wait().value();
    comm.all_reduce(borrow_mut(data), Op::sum, {.quantize = int8_between_sites}).wait().value();
    EXPECT_TRUE(data == plain);
    const CallOptions options{
        .quantize = {.codec = Codec::int8, .between_sites = comm.rank() == 1}};
    EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(data), Op::sum, options).wait(),
                      ErrorCode::mismatch, {"codec int8 between sites"}));
  });
}

}  // namespace
}  // namespace ferrule::test
