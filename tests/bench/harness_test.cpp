// The check must be able to fail, and the loop must time what it says that it times.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/harness/data.h"
#include "bench/harness/measure.h"
#include "bench/harness/sweep.h"
#include "bench/harness/words.h"

namespace ferrule::bench {
namespace {

std::vector<std::byte> bytes_of(const Pattern& pattern, std::size_t count) {
  std::vector<std::byte> bytes(count * size_of(pattern.type));
  pattern.fill(bytes.data(), count);
  return bytes;
}

TEST(Check, NoticesAMissingPeerForEveryTypeAndOp) {
  const Sweep sweep{.max_bytes = 2048, .types = parse_types("all"), .ops = parse_ops("all")};
  for (const Case& what : cases_of(sweep, 5)) {
    SCOPED_TRACE(std::string(name_of(what.type)) + " " + std::string(name_of(what.op)));
    const Data data(what, 1);
    EXPECT_EQ(data.count_wrong(0, bytes_of(data.reduction({4, 2, 0, 3, 1}), what.count).data()), 0);
    EXPECT_GT(data.count_wrong(0, bytes_of(data.reduction({0, 1, 3, 4}), what.count).data()),
              what.count / 10);
  }
}

TEST(Check, NoticesSlicesThatChangedPlaces) {
  constexpr std::size_t slice_bytes = 1 << 18;
  const Case what{.peers = 2, .count = slice_bytes};
  const Data data(what, 1);
  std::vector<std::byte> bytes = bytes_of(data.reduction({0, 1}), what.count);
  std::swap_ranges(&bytes[0], &bytes[slice_bytes], &bytes[slice_bytes]);
  EXPECT_GT(data.count_wrong(0, bytes.data()), what.count / 3);
}

TEST(Check, AcceptsFloatSumsAndProductsMadeInAnotherOrder) {
  for (const Op op : {Op::sum, Op::prod}) {
    const Case what{.peers = 33, .op = op, .count = 1000};
    const Data data(what, 1);
    std::vector<float> result(what.count, op == Op::sum ? 0 : 1);
    std::vector<float> input(what.count);
    for (int rank = what.peers - 1; rank >= 0; --rank) {
      data.input(rank).fill(reinterpret_cast<std::byte*>(input.data()), what.count);
      for (std::size_t i = 0; i < what.count; ++i) {
        result[i] = op == Op::sum ? result[i] + input[i] : result[i] * input[i];
      }
    }
    EXPECT_EQ(data.count_wrong(0, reinterpret_cast<std::byte*>(result.data())), 0);
  }
}

// A group of one, whose all-reduce is a copy of all but the last `skipped_bytes`.
class Alone : public Backend {
 public:
  Alone() : Backend(0, 1) {}

  [[nodiscard]] bool supports(const Case&, bool) const override { return true; }
  void barrier() override {}
  void maximum(std::span<double>) override {}

  Operation prepare(const Call& call) override {
    const auto run = [this, call] {
      std::memmove(call.output, call.input, call.bytes() - skipped_bytes);
      if (spoils_input) call.input[2] ^= std::byte{1};
    };
    return {run, call.output};
  }

  std::size_t skipped_bytes = 0;
  bool spoils_input = false;
};

class Loop : public testing::Test {
 protected:
  Measurement run(Backend& backend, bool in_place) const {
    return measure(backend, options, what, in_place, input, output);
  }

  const Case what{.type = DataType::int32, .count = Pattern::period + 7};
  const Options options{.cases = {what}, .iterations = 3, .warmups = 0};
  const Memory input{what.bytes()};
  const Memory output{what.bytes()};
};

TEST_F(Loop, FailsTheRunForOneElementLeftUnwritten) {
  Alone backend;
  EXPECT_EQ(run(backend, false).wrong, 0);
  backend.skipped_bytes = 4;
  EXPECT_EQ(run(backend, false).wrong, 2);  // In the check, and after the timed iterations.
  EXPECT_THROW(run_cases(backend, options), std::runtime_error);
}

TEST_F(Loop, CountsAnInputThatWasChanged) {
  Alone backend;
  backend.spoils_input = true;
  EXPECT_EQ(run(backend, false).wrong, 1);
}

TEST_F(Loop, RefillsTheInputInPlace) {
  // Spoiling it an even number of times in a row would make it whole again.
  Alone backend;
  backend.spoils_input = true;
  const Options twice{.iterations = 2, .warmups = 0};
  EXPECT_EQ(measure(backend, twice, what, true, input, output).wrong, 2);
}

TEST_F(Loop, TakesTheMedianOfTheSlowestRank) {
  struct BesideASlowRank : Alone {
    void maximum(std::span<double> values) override {
      const double slow_us[] = {9e9, 1e9, 2e9};
      if (values.size() == 3) std::copy_n(slow_us, 3, values.begin());
    }
  } backend;
  EXPECT_EQ(run(backend, true).time_us.median, 2e9);
}

}  // namespace
}  // namespace ferrule::bench
