// Quantised collectives between real processes.
#include <cmath>
#include <cstring>
#include <random>

#include "bench/harness/elements.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

constexpr Codec all_codecs[] = {Codec::int8, Codec::int4, Codec::int8_zero_point,
                                Codec::int4_zero_point, Codec::bf16};

std::vector<float> uniform_floats(std::size_t count, unsigned seed) {
  std::minstd_rand random(seed + 1);
  random.discard(8);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 20001) / 10000 - 1;
  return values;
}

/// Floats of any type.
struct Reals {
  Reals(DataType real_type, const std::vector<float>& values)
      : type(real_type), bytes(values.size() * size_of(type)) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      const std::uint64_t bits = bench::encode(type, values[index]);
      std::memcpy(&bytes[index * size_of(type)], &bits, size_of(type));
    }
  }

  double operator[](std::size_t index) const {
    return bench::decode(type, &bytes[index * size_of(type)]);
  }
  BorrowMut part(std::size_t first, std::size_t count) {
    return {bytes.data() + first * size_of(type), count, type};
  }

  DataType type;
  std::vector<std::byte> bytes;
};

void expect_same_everywhere(Communicator& comm, std::vector<std::byte> bytes) {
  const std::vector<std::byte> own = bytes;
  comm.broadcast(borrow_mut(bytes), 0).wait().value();
  EXPECT_TRUE(bytes == own);
}

/// Of docs/quantization.md, for stochastic rounding and sums of at most that magnitude.
double error_bound(Codec codec, DataType type, double magnitude, int encodings) {
  const bool nibbles = codec == Codec::int4 || codec == Codec::int4_zero_point;
  const double step = codec == Codec::bf16 ? 0x1p-7 : nibbles ? 2.0 / 14 : 2.0 / 254;
  return magnitude * (std::pow(1 + step, encodings) - 1 + std::ldexp(2, -bench::digits_of(type)));
}

/// The three collectives in place, with `part` values for each rank.
void check_quantized_collectives(Communicator& comm, DataType type, CallOptions options, Op op,
                                 std::size_t part) {
  const std::size_t count = part * comm.size();
  const std::size_t own = part * comm.rank();
  std::vector<Reals> inputs;
  std::vector<double> expected(count);
  options.scale = 0.5;
  const double factor = op == Op::avg ? 1.0 / comm.size() : op == Op::premul_sum ? 0.5 : 1;
  for (int rank = 0; rank < comm.size(); ++rank) {
    inputs.emplace_back(type, uniform_floats(count, rank));
    for (std::size_t at = 0; at < count; ++at) expected[at] += inputs[rank][at] * factor;
  }
  const Codec codec = options.quantize.codec;
  const double bound = error_bound(codec, type, comm.size() * factor, comm.size());

  Reals data = inputs[comm.rank()];
  comm.all_reduce(data.part(0, count), op, options).wait().value();
  for (std::size_t at = 0; at < count; ++at) ASSERT_NEAR(data[at], expected[at], bound);
  expect_same_everywhere(comm, data.bytes);

  data = inputs[comm.rank()];
  comm.reduce_scatter(as_borrow(data.part(0, count)), data.part(own, part), op, options)
      .wait()
      .value();
  for (std::size_t at = own; at < own + part; ++at) ASSERT_NEAR(data[at], expected[at], bound);

  data = inputs[comm.rank()];
  comm.all_gather(as_borrow(data.part(own, part)), data.part(0, count), options).wait().value();
  for (std::size_t at = 0; at < count; ++at) {
    ASSERT_NEAR(data[at], inputs[at / part][at], error_bound(codec, type, 1, 1));
  }
  expect_same_everywhere(comm, data.bytes);
}

TEST(Quantized, EveryCodecTypeAndAlgorithmKeepsItsBoundWithTheSameBitsEverywhere) {
  using enum Algorithm;
  for (const auto& [algorithm, peers] :
       {std::pair{ring, 3}, {halving, 5}, {direct, 4}, {tree, 4}, {doubling, 2}, {automatic, 1}}) {
    Cluster cluster;
    cluster.options.algorithm = algorithm;
    cluster.options.transport = peers == 4 ? Transport::automatic : Transport::tcp;
    cluster.spawn_group(peers, [](Communicator& comm) {
      std::size_t turn = 0;
      for (const DataType type : {DataType::float32, DataType::bfloat16, DataType::float16}) {
        for (const Codec codec : all_codecs) {
          for (const std::size_t part :
               {0, 1, 777, ++turn % 7 == 0 && comm.size() == 3 ? 140'001 : 256}) {
            const auto rounding = turn % 2 == 0 ? Rounding::nearest : Rounding::stochastic;
            check_quantized_collectives(comm, type, {.quantize = {codec, rounding}},
                                        std::array{Op::sum, Op::avg, Op::premul_sum}[turn % 3],
                                        part);
          }
        }
      }
    });
  }
}

TEST(Quantized, TheBoundsAndTheSameBitsHoldAcrossSites) {
  for (const auto& [labels, algorithm] :
       {std::pair<std::string_view, Algorithm>{"aba", Algorithm::hierarchical},
        {"abcab", Algorithm::hierarchical},
        {"abab", Algorithm::halving}}) {
    Cluster cluster;
    cluster.options.algorithm = algorithm;
    cluster.adjust = [sites = labels](int index, JoinOptions& options) {
      options.site = sites.substr(index, 1);
    };
    cluster.spawn_group(static_cast<int>(labels.size()), [](Communicator& comm) {
      for (const DataType type : {DataType::float32, DataType::bfloat16, DataType::float16}) {
        for (std::size_t turn = 0; turn < 12; ++turn) {
          const Quantization quantize{
              all_codecs[turn % 5], Rounding::stochastic, {}, turn % 4 != 0};
          check_quantized_collectives(comm, type, {.quantize = quantize},
                                      std::array{Op::sum, Op::avg, Op::premul_sum}[turn % 3],
                                      std::array{0, 1, 777, 9001}[turn / 3]);
        }
      }
    });
  }
}

TEST(Quantized, Int8IsWithinOnePercentAmongFourPeersAndSendsAQuarter) {
  Cluster cluster;
  cluster.options.algorithm = Algorithm::ring;
  cluster.spawn_group(4, [](Communicator& comm) {
    const std::vector<float> input = uniform_floats(1 << 18, comm.rank());
    std::vector<float> exact(input.size());
    std::vector<float> rough(input.size());
    const Report plain = comm.all_reduce(borrow(input), borrow_mut(exact), Op::sum).wait().value();
    const Report quantized =
        comm.all_reduce(borrow(input), borrow_mut(rough), Op::sum, {.quantize = {Codec::int8}})
            .wait()
            .value();
    double error = 0;
    double norm = 0;
    for (std::size_t at = 0; at < input.size(); ++at) {
      error += std::pow(rough[at] - exact[at], 2);
      norm += std::pow(exact[at], 2);
    }
    EXPECT_GT(error, 0);
    EXPECT_LT(std::sqrt(error / norm), 0.01);
    EXPECT_EQ(quantized.bytes_sent, plain.bytes_sent / 1024 * 264);
  });
}

TEST(Quantized, NaNAndInfinityReachEveryPeerAndSpoilNoNeighbour) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    for (const Codec codec : all_codecs) {
      std::vector<float> data(1000, 1);
      data[comm.rank() * 300] = std::array{NAN, INFINITY, -INFINITY}[comm.rank()];
      comm.all_reduce(borrow_mut(data), Op::avg, {.quantize = {codec}}).wait().value();
      EXPECT_TRUE(std::isnan(std::exchange(data[0], 1.0F)));
      EXPECT_EQ(std::exchange(data[300], 1.0F), INFINITY);
      EXPECT_EQ(std::exchange(data[600], 1.0F), -INFINITY);
      for (const float value : data) ASSERT_NEAR(value, 1, 1e-6);

      // The sum passes the largest float16, 65504. The average must not, and the sum must show it.
      for (const Op op : {Op::avg, Op::sum}) {
        std::vector<Float16> halves(300, {0x7BFF});
        comm.all_reduce(borrow_mut(halves), op, {.quantize = {codec}}).wait().value();
        EXPECT_EQ(halves[299].bits, op == Op::avg ? 0x7BFF : 0x7C00);
      }
    }
  });
}

TEST(Quantized, ErrorFeedbackLosesNothingOverTheCallsAlsoWhenThePartsMove) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    const std::vector<float> input = uniform_floats(5000, comm.rank());
    std::vector<float> residual(input.size());
    std::vector<float> output(input.size());
    std::vector<double> missing(input.size());  // Of the sums, as this peer's share of it.
    const CallOptions options{.on_peer_loss = OnPeerLoss::retry,
                              .quantize = {Codec::int4, {}, borrow_mut(residual)}};
    for (int call = 0; call < 20; ++call) {
      if (call == 10 && comm.rank() == 2) return;
      if (call == 10) std::copy(residual.begin(), residual.end(), missing.begin());
      const auto peers = comm.all_reduce(borrow(input), borrow_mut(output), Op::avg, options)
                             .wait()
                             .value()
                             .peers();
      EXPECT_EQ(peers, call < 10 ? 3U : 2U);
      for (std::size_t at = 0; at < input.size(); ++at) missing[at] += input[at] - output[at];
    }
    for (std::size_t at = 0; at < input.size(); ++at) missing[at] -= residual[at];
    comm.all_reduce(borrow_mut(missing), Op::sum).wait().value();
    for (const double lost : missing) ASSERT_NEAR(lost, 0, 1e-4);
  });
}

TEST(Quantized, AFailedCallRestoresTheInputAndTheResidual) {
  for (const bool gathers : {false, true}) {
    Cluster cluster;
    cluster.options.algorithm = Algorithm::ring;
    const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 1 << 20, true});
    const auto peers = cluster.spawn_group(3, [&](Communicator& comm) {
      constexpr std::size_t part = 1'200'000;
      const std::vector<float> original = uniform_floats(3 * part, comm.rank());
      std::vector<float> data = original;
      const std::span input = gathers ? std::span(data).subspan(comm.rank() * part, part) : data;
      const std::size_t first = input.data() - data.data();
      std::vector<float> residual(input.size(), 0.001F);
      const CallOptions options{
          .quantize = {Codec::int8, Rounding::stochastic, borrow_mut(residual)}};
      Pending pending = gathers ? comm.all_gather(borrow(input), borrow_mut(data), options)
                                : comm.all_reduce(borrow_mut(data), Op::sum, options);
      EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::peer_lost));
      EXPECT_TRUE(std::equal(input.begin(), input.end(), &original[first]));
      EXPECT_EQ(std::count(residual.begin(), residual.end(), 0.001F), std::ssize(residual));
    });
    cluster.await_flag(0);
    cluster.kill(peers[2]);
  }
}

TEST(Quantized, BadOptionsAndDifferentCodecsAreRefused) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<float> data(100, 1);
    std::vector<float> residual(100);
    std::vector<int> integers(100);
    const auto refused = [](Pending pending, std::string_view cause) {
      return fails(std::move(pending).wait(), ErrorCode::invalid_argument, {cause});
    };
    const auto with = [&](Codec codec, BorrowMut lost, Op op = Op::sum) {
      return comm.all_reduce(borrow_mut(data), op, {.quantize = {codec, {}, lost}});
    };
    const CallOptions int8{.quantize = {Codec::int8}};
    EXPECT_TRUE(refused(comm.all_reduce(borrow_mut(integers), Op::sum, int8), "int32 cannot be"));
    EXPECT_TRUE(refused(comm.broadcast(borrow_mut(data), 0, int8), "only all_reduce"));
    EXPECT_TRUE(refused(with(static_cast<Codec>(9), {}), "codec 9"));
    EXPECT_TRUE(refused(with(Codec::none, borrow_mut(residual)), "no codec"));
    EXPECT_TRUE(
        refused(with(Codec::int8, borrow_mut(residual.data(), 99)), "must be 100 x float32"));
    EXPECT_TRUE(refused(with(Codec::int8, borrow_mut(data)), "overlaps"));
    EXPECT_TRUE(refused(with(Codec::int8, borrow_mut(residual), Op::max), "not defined for max"));
    const std::array batch{borrow_mut(data), borrow_mut(data)};
    const CallOptions shared{.quantize = {Codec::int8, {}, borrow_mut(residual)}};
    EXPECT_TRUE(fails(comm.all_reduce_batch(batch, Op::sum, 1, shared)[0],
                      ErrorCode::invalid_argument, {"share one residual"}));
    EXPECT_TRUE(fails(with(comm.rank() == 0 ? Codec::int8 : Codec::int4, {}).wait(),
                      ErrorCode::mismatch, {"codec int8", "codec int4"}));
    EXPECT_EQ(data, std::vector<float>(100, 1));
    expect_working(comm);
  });
}

}  // namespace
}  // namespace ferrule::test
