// The 8-bit floats and the factors of `premul_sum`, between real peers. tests/simd has the
// arithmetic itself, so the values here give the same result in any order.
#include <cmath>
#include <cstring>

#include "tests/support/weights.h"

namespace ferrule::test {
namespace {

/// One call is small enough to commit early, and the other is not.
constexpr std::size_t small_and_large[] = {3, sanitized ? 10'001 : 300'001};

template <class T>
std::vector<T> repeating(const std::vector<T>& pattern, std::size_t count) {
  std::vector<T> values(count);
  for (std::size_t at = 0; at < count; ++at) values[at] = pattern[at % pattern.size()];
  return values;
}

/// Runs every reducing collective, where `sum_of(n)` is the result over the first n ranks.
template <class T>
void expect_reductions(Communicator& comm, DataType type, Op op, const CallOptions& options,
                       const std::vector<T>& own,
                       const std::function<std::vector<T>(int)>& sum_of) {
  for (const std::size_t count : small_and_large) {
    SCOPED_TRACE(testing::Message() << count << " x " << name_of(type) << ", " << name_of(op));
    const std::size_t part = count * own.size();
    const std::vector<T> input = repeating(own, part * comm.size());
    std::vector<T> output(part);
    const Borrow in{input.data(), part, type};
    const BorrowMut out{output.data(), part, type};
    const auto gives = [&](Pending pending, int ranks) {
      if (auto done = succeeds(std::move(pending).wait()); !done) return done;
      const bool right = ranks == 0 || output == repeating(sum_of(ranks), part);
      std::fill(output.begin(), output.end(), T{1});
      return right ? testing::AssertionSuccess() : testing::AssertionFailure() << "it is wrong";
    };
    const int all = comm.size();
    EXPECT_TRUE(gives(comm.all_reduce(in, out, op, options), all));
    EXPECT_TRUE(gives(comm.reduce(in, out, op, 0, options), comm.rank() == 0 ? all : 0));
    EXPECT_TRUE(
        gives(comm.reduce_scatter({input.data(), input.size(), type}, out, op, options), all));
    if (op == Op::avg) continue;
    EXPECT_TRUE(gives(comm.scan(in, out, op, options), comm.rank() + 1));
    EXPECT_TRUE(gives(comm.exclusive_scan(in, out, op, options), comm.rank()));
  }
}

/// The bits of a few values.
struct Float8Bits {
  DataType type;
  std::array<std::uint8_t, 9> whole;  ///< From 0 to 8.
  std::uint8_t largest;
};

constexpr Float8Bits float8_bits[] = {
    {DataType::float8_e4m3, {0, 0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50}, 0x7E},
    {DataType::float8_e5m2, {0, 0x3C, 0x40, 0x42, 0x44, 0x45, 0x46, 0x47, 0x48}, 0x7B}};

void expect_float8_reductions(Communicator& comm, const Float8Bits& bits) {
  using Bytes = std::vector<std::uint8_t>;
  constexpr std::uint8_t nan = 0x7F;
  const int rank = comm.rank();
  // Beside a small number there are the largest one, and a NaN from the first rank.
  const auto check = [&](Op op, int own, int (*result_of)(int), const CallOptions& options = {}) {
    expect_reductions<std::uint8_t>(comm, bits.type, op, options,
                                    {bits.whole[own], bits.largest, rank == 0 ? nan : bits.largest},
                                    [&](int ranks) {
                                      return Bytes{bits.whole[result_of(ranks)], bits.largest, nan};
                                    });
  };
  check(Op::sum, rank + 1, [](int ranks) { return ranks * (ranks + 1) / 2; });
  check(Op::prod, 2, [](int ranks) { return 1 << ranks; });
  check(Op::min, 5 - rank, [](int ranks) { return 6 - ranks; });
  check(Op::max, rank + 1, [](int ranks) { return ranks; });
  check(Op::avg, 2 * rank + 1, [](int ranks) { return ranks; });
  check(Op::premul_sum, 1, [](int ranks) { return 2 * ranks; }, {.scale = 2});
  check(Op::premul_sum, 1, [](int ranks) { return ranks * (ranks + 1) / 2; },
        {.factor = {&bits.whole[rank + 1], 1, bits.type}});
}

TEST(Float8, ReducesAndSaturatesInEveryCollective) {
  for (const int peers : {1, 3}) {
    Cluster cluster;
    cluster.spawn_group(peers, [](Communicator& comm) {
      for (const Float8Bits& bits : float8_bits) expect_float8_reductions(comm, bits);
    });
  }
}

TEST(Float8, KeepsItsBitsInMessagesSyncsAndSnapshots) {
  const auto sent = repeating<std::uint8_t>({0x01, 0xFF, 0x7C, 0x80}, 1001);
  for (const Float8Bits& bits : float8_bits) {
    Cluster cluster;
    cluster.spawn_group(2, [&](Communicator& comm) {
      std::vector<std::uint8_t> values(sent.size());
      const BorrowMut memory{values.data(), values.size(), bits.type};
      SharedState state = SharedState::create({{"values", memory}}, 1).value();
      if (comm.rank() == 0) {
        std::copy(sent.begin(), sent.end(), values.begin());
        comm.send({{values.data(), values.size(), bits.type}, 1}).wait().value();
        comm.sync(state, {SyncStrategy::send_only}).value();
        Publisher publisher = Publisher::open(state, topic_of(cluster)).value();
        publisher.publish(state).value();
        cluster.await_flag(0);
        return;
      }
      const auto has_come = [&] {
        const bool same = values == sent;
        std::fill(values.begin(), values.end(), 0);
        return same;
      };
      comm.receive({memory, 0}).wait().value();
      EXPECT_TRUE(has_come());
      comm.sync(state, {SyncStrategy::receive_only}).value();
      EXPECT_TRUE(has_come());
      Subscriber subscriber = Subscriber::open(state, topic_of(cluster)).value();
      EXPECT_TRUE(subscriber.update(state, patiently).value());
      EXPECT_TRUE(has_come());
      ++cluster.flags[0];
    });
  }
}

/// The ranks' factors are odd multiples of `unit`, and are passed as elements or as scales.
template <class T>
void expect_premultiplied(Communicator& comm, T unit, bool as_element) {
  // Integers wrap, and the floats here are small and whole.
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  const auto factor_of = [&](int rank) {
    return static_cast<T>(static_cast<Wide>(unit) * static_cast<Wide>(2 * rank + 1));
  };
  const auto input_of = [](int rank) {
    return std::vector{static_cast<T>(rank + 1), static_cast<T>(100), static_cast<T>(-7 - rank)};
  };
  const T own = factor_of(comm.rank());
  alignas(T) std::byte unaligned[1 + sizeof(T)];
  std::memcpy(&unaligned[1], &own, sizeof own);
  const CallOptions options = as_element
                                  ? CallOptions{.factor = {&unaligned[1], 1, data_type_of<T>()}}
                                  : CallOptions{.scale = static_cast<double>(own)};
  expect_reductions<T>(
      comm, data_type_of<T>(), Op::premul_sum, options, input_of(comm.rank()), [&](int ranks) {
        std::vector<T> sums(3);
        for (int rank = 0; rank < ranks; ++rank) {
          for (std::size_t at = 0; at < sums.size(); ++at) {
            const Wide product =
                static_cast<Wide>(input_of(rank)[at]) * static_cast<Wide>(factor_of(rank));
            sums[at] = static_cast<T>(static_cast<Wide>(sums[at]) + product);
          }
        }
        return sums;
      });
}

TEST(PremulSum, TakesScalesForIntegersAndExactFactors) {
  for (const int peers : {1, 3}) {
    Cluster cluster;
    cluster.spawn_group(peers, [](Communicator& comm) {
      for (const bool as_element : {false, true}) {
        expect_premultiplied<std::int8_t>(comm, -25, as_element);
        expect_premultiplied<std::uint16_t>(comm, 13'001, as_element);
        expect_premultiplied<std::int32_t>(comm, -400'000'001, as_element);
      }
      expect_premultiplied<std::int64_t>(comm, -(std::int64_t{1} << 60), false);
      // No double holds this one.
      expect_premultiplied<std::uint64_t>(comm, 0x9E3779B97F4A7C15, true);
      expect_premultiplied<float>(comm, -3, true);
      expect_premultiplied<double>(comm, 0x1p40 + 1, true);
    });
  }
}

TEST(PremulSum, AFactorIsLikeTheScaleInQuantisedAndSparseCalls) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    const float factor = 0.3F * static_cast<float>(comm.rank() + 2);
    for (const Quantization& quantize :
         {Quantization{.codec = Codec::int8}, Quantization{.top_k = 0.25}}) {
      for (const std::size_t count : small_and_large) {
        const auto input = repeating<float>({1, -2.5F, 0.1F, 7, 0}, count);
        const auto result_with = [&](CallOptions options) {
          std::vector<float> output(count);
          options.quantize = quantize;
          comm.all_reduce(borrow(input), borrow_mut(output), Op::premul_sum, options)
              .wait()
              .value();
          return output;
        };
        const std::vector<float> result = result_with({.factor = borrow(&factor, 1)});
        EXPECT_TRUE(result == result_with({.scale = factor}));
        EXPECT_FALSE(result == result_with({}));
      }
    }
  });
}

TEST(PremulSum, RefusesWhatItCannotApply) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    std::vector<float> floats(8, 1);
    std::vector<float> residual(8);
    std::vector<std::uint8_t> bytes(8, 1);
    const float two[] = {2, 2};
    const Borrow factor = borrow(two, 1);
    const auto refuses = [&](BorrowMut data, const CallOptions& options, std::string_view words,
                             Op op = Op::premul_sum) {
      EXPECT_TRUE(
          fails(comm.all_reduce(data, op, options).wait(), ErrorCode::invalid_argument, {words}))
          << words;
    };
    for (const double scale : {0.5, -1.0, 256.0, std::nan("")}) {
      refuses(borrow_mut(bytes), {.scale = scale}, "a whole number that uint8 can hold");
    }
    const BorrowMut data = borrow_mut(floats);
    refuses(data, {.factor = factor}, "only for premul_sum", Op::sum);
    refuses(data, {.factor = borrow(two, 2)}, "is 2 x float32, and must be 1 x float32");
    refuses(borrow_mut(bytes), {.factor = factor}, "is 1 x float32, and must be 1 x uint8");
    refuses(data, {.factor = {nullptr, 1, DataType::float32}}, "the factor is a null pointer");
    refuses(data, {.factor = {two, 1, DataType{14}}}, "type 14 of the factor");
    refuses(data, {.scale = 2, .factor = factor}, "both a factor and a scale");
    refuses(data, {.factor = {two, 1, DataType::float32, MemoryKind::device}},
            "only a stream_ordered call");
    refuses(data, {.factor = borrow(&floats[7], 1)}, "the factor overlaps");
    refuses(data,
            {.quantize = {.codec = Codec::int8, .residual = borrow_mut(residual)},
             .factor = borrow(&residual[3], 1)},
            "the factor overlaps");
    EXPECT_TRUE(fails(comm.barrier({.factor = factor}).wait(), ErrorCode::invalid_argument,
                      {"only for premul_sum"}));
    for (const Float8Bits& bits : float8_bits) {
      const BorrowMut float8{bytes.data(), bytes.size(), bits.type};
      refuses(float8, {.quantize = {.codec = Codec::int8}}, "cannot be quantised");
      refuses(float8, {.quantize = {.top_k = 0.5}}, "cannot be quantised");
      refuses(float8, {}, "bit_or is not defined on float8", Op::bit_or);
    }

    // An input that is only read may hold the factor.
    floats[7] = 3;
    comm.all_reduce(borrow(floats), borrow_mut(residual), Op::premul_sum,
                    {.factor = borrow(&floats[7], 1)})
        .wait()
        .value();
    EXPECT_EQ(residual, (std::vector<float>{3, 3, 3, 3, 3, 3, 3, 9}));
  });
}

}  // namespace
}  // namespace ferrule::test
