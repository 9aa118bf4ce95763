// The sparse all-reduce between real processes.
#include <cmath>
#include <numeric>
#include <random>

#include "simd/sparsity.h"
#include "tests/support/middlebox.h"

namespace ferrule::test {
namespace {

std::vector<float> normal_floats(std::size_t count, int rank) {
  std::mt19937 random(rank);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

/// Every 64th value of each rank is 1 or 2 in magnitude, which two bits hold exactly, and all the
/// others are a quarter. The ranks agree on some of those places.
float peak_of(int rank, std::size_t index) {
  if (index % 64 != static_cast<std::size_t>(rank / 2)) return 0;
  return std::array{1.0F, -2.0F, 2.0F}[(index / 64 + rank) % 3];
}

void expect_sum_of_peaks(Communicator& comm, std::size_t count, Op op) {
  std::vector<float> values(count);
  std::vector<float> residual(count);
  for (std::size_t at = 0; at < count; ++at) {
    values[at] = peak_of(comm.rank(), at) == 0 ? 0.25F : peak_of(comm.rank(), at);
  }
  const float scale = op == Op::premul_sum ? 0.5F : 1;
  const Quantization quantize{.residual = borrow_mut(residual), .top_k = 1.0 / 64};
  comm.all_reduce(borrow_mut(values), op, {.scale = scale, .quantize = quantize}).wait().value();
  for (std::size_t at = 0; at < count; ++at) {
    float sum = 0;
    for (int rank = 0; rank < comm.size(); ++rank) sum += scale * peak_of(rank, at);
    ASSERT_EQ(values[at], op == Op::avg ? sum / static_cast<float>(comm.size()) : sum) << at;
    ASSERT_EQ(residual[at], peak_of(comm.rank(), at) == 0 ? scale / 4 : 0) << at;
  }
}

TEST(Sparse, EveryAlgorithmGivesTheSumOfWhatEachPeerKeeps) {
  using enum Algorithm;
  for (const auto& [algorithm, labels] : {std::pair<Algorithm, std::string_view>{automatic, "a"},
                                          {ring, "aaa"},
                                          {halving, "aaaaa"},
                                          {direct, "aaaa"},
                                          {hierarchical, "abcab"}}) {
    Cluster cluster;
    cluster.options.algorithm = algorithm;
    cluster.options.transport = algorithm == direct ? Transport::automatic : Transport::tcp;
    cluster.options.reactors = algorithm == ring ? 2 : 1;
    cluster.adjust = [sites = labels](int index, JoinOptions& options) {
      options.site = sites.substr(index, 1);
    };
    cluster.spawn_group(static_cast<int>(labels.size()), [](Communicator& comm) {
      for (const Op op : {Op::sum, Op::avg, Op::premul_sum}) {
        for (const std::size_t count : {0, 64, 4096, 300'032}) expect_sum_of_peaks(comm, count, op);
      }
      std::vector<BFloat16> halves(5000, {0});
      halves[4999] = {0x3F80};
      comm.all_reduce(borrow_mut(halves), Op::avg, {.quantize = {.top_k = 0.01}}).wait().value();
      EXPECT_TRUE(halves[4999].bits == 0x3F80 && halves[0].bits == 0);
    });
  }
}

TEST(Sparse, FourPeersSendAFiftiethGetTheSameBitsAndLoseNothing) {
  for (const bool between_sites : {false, true}) {
    Cluster cluster;
    cluster.adjust = [&](int index, JoinOptions& options) {
      if (between_sites) options.site = index % 2 == 0 ? "a" : "b";
    };
    cluster.spawn_group(4, [&](Communicator& comm) {
      const std::vector<float> input = normal_floats(1 << 18, comm.rank());
      std::vector<float> exact(input.size());
      std::vector<float> output(input.size());
      std::vector<float> residual(input.size());
      std::vector<float> arrived(input.size());
      const Report dense = *comm.all_reduce(borrow(input), borrow_mut(exact), Op::sum).wait();
      const CallOptions options{.quantize = {{}, {}, borrow_mut(residual), between_sites, 0.03}};
      for (int call = 0; call < 5; ++call) {
        const Report sparse =
            comm.all_reduce(borrow(input), borrow_mut(output), Op::sum, options).wait().value();
        EXPECT_TRUE(between_sites || 50 * sparse.bytes_sent < dense.bytes_sent);
        // Between sites only their two sums are sparse.
        const auto kept = output.size() - std::count(output.begin(), output.end(), 0.0F);
        EXPECT_LE(kept, (between_sites ? 2U : 4U) * 123 * 64);
        std::vector<float> firsts = output;
        comm.broadcast(borrow_mut(firsts), 0).wait().value();
        EXPECT_TRUE(firsts == output);
        for (std::size_t at = 0; at < input.size(); ++at) arrived[at] += output[at];
      }
      comm.all_reduce(borrow_mut(residual), Op::sum).wait().value();
      for (std::size_t at = 0; at < input.size(); ++at) {
        ASSERT_NEAR(arrived[at] + residual[at], 5 * exact[at], 1e-4);
      }
    });
  }
}

TEST(Sparse, AfterADeathTheInputAndTheResidualAreBackAndARetryIsRight) {
  Cluster cluster;
  cluster.options.algorithm = Algorithm::direct;
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 100'000, true});
  const auto peers = cluster.spawn_group(3, [](Communicator& comm) {
    const std::vector<float> input = normal_floats(1 << 22, comm.rank());
    const auto reduced = [&] {
      std::pair both(input, std::vector<float>(input.size(), 0.001F));
      const CallOptions options{.on_peer_loss = OnPeerLoss::retry,
                                .quantize = {.residual = borrow_mut(both.second), .top_k = 0.1}};
      EXPECT_EQ(comm.all_reduce(borrow_mut(both.first), Op::avg, options).wait()->peers(), 2U);
      return both;
    };
    const auto disturbed = reduced();
    EXPECT_TRUE(disturbed == reduced());
  });
  cluster.await_flag(0);
  cluster.kill(peers[2]);
}

TEST(Sparse, ASliceWithCorruptIndicesIsRefusedAndSentAgain) {
  // With every value kept, half of a chunk is its map. Inverted, a byte of that repeats an index.
  constexpr auto sparsity = simd::Sparsity::of(1, 2);
  constexpr std::size_t in_the_map = sparsity.bytes_of(1) - sparsity.map_bytes() / 2;
  Cluster cluster;
  const Middlebox middlebox(
      cluster, 1, {.fault = Middlebox::Fault::flip, .after_bytes = in_the_map, .flipped_bits = -1});
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<float> values(4096, 1);
    values[0] = 0;
    const Report report =
        comm.all_reduce(borrow_mut(values), Op::sum, {.quantize = {.top_k = 1}}).wait().value();
    EXPECT_EQ(report.attempts, 2U);
    EXPECT_EQ(std::count(values.begin() + 1, values.end(), 2.0F), 4095);
  });
}

TEST(Sparse, BadAndDifferentOptionsAreRefused) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<float> data(100, 1);
    std::vector<float> both(200);
    std::vector<int> integers(100);
    const auto refused = [](Pending pending, std::string_view cause) {
      return fails(std::move(pending).wait(), ErrorCode::invalid_argument, {cause});
    };
    const auto with = [&](Quantization quantize, Op op = Op::sum) {
      return comm.all_reduce(borrow_mut(data), op, {.quantize = quantize});
    };
    const CallOptions sparse{.quantize = {.top_k = 0.5}};
    for (const double share : {-0.1, 3.0, double{NAN}}) {
      EXPECT_TRUE(refused(with({.top_k = share}), "from 0 to 1"));
    }
    EXPECT_TRUE(refused(with({.top_k = 0.5, .value_bits = 3}), "not 2, 4 or 8"));
    EXPECT_TRUE(refused(with({.codec = Codec::int8, .top_k = 0.5}), "takes no codec"));
    EXPECT_TRUE(refused(with({.top_k = 0.5}, Op::max), "only for an all_reduce with sum"));
    EXPECT_TRUE(refused(comm.all_gather(borrow(data), borrow_mut(both), sparse), "only for"));
    EXPECT_TRUE(refused(comm.all_reduce(borrow_mut(integers), Op::sum, sparse), "int32 cannot"));
    EXPECT_TRUE(fails(with({.top_k = comm.rank() == 0 ? 0.5 : 0.25}).wait(), ErrorCode::mismatch,
                      {"top_k 0.5 in 2 bits", "top_k 0.25"}));
    EXPECT_EQ(data, std::vector<float>(100, 1));
    expect_working(comm);
  });
}

}  // namespace
}  // namespace ferrule::test
