#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "bench/harness/data.h"
#include "simd/reduce.h"
#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

void expect_right(Communicator& comm, DataType type, Op op, std::size_t count, bool in_place) {
  const bench::Data data({.peers = comm.size(), .type = type, .op = op, .count = count}, count);
  // One byte off, so that no element is aligned.
  std::vector<std::byte> input(count * size_of(type) + 1);
  std::vector<std::byte> other(input.size());
  std::byte* output = (in_place ? input : other).data() + 1;
  data.input(comm.rank()).fill(input.data() + 1, count);
  const auto report = comm.all_reduce({input.data() + 1, count, type}, {output, count, type}, op,
                                      {.scale = bench::scale_of(comm.rank())})
                          .wait();
  ASSERT_TRUE(succeeds(report));
  EXPECT_EQ(data.count_wrong(comm.rank(), output), 0U)
      << count << " x " << name_of(type) << ", " << name_of(op) << ", " << comm.size() << " peers";
}

void expect_every_type_and_op(Communicator& comm) {
  bool in_place = false;
  for (int type_index = 0; type_index <= static_cast<int>(DataType::float64); ++type_index) {
    for (int op_index = 0; op_index <= static_cast<int>(Op::premul_sum); ++op_index) {
      const auto type = static_cast<DataType>(type_index);
      const auto op = static_cast<Op>(op_index);
      // The scales here are not whole, so numerics_test.cpp has that operator on integers.
      if (!simd::supports(type, op) || (op == Op::premul_sum && !is_floating(type))) continue;
      for (const int count : {0, 1, comm.size() - 1, 1001, 2049}) {
        expect_right(comm, type, op, count, in_place = !in_place);
      }
    }
  }
  // Large enough for several waves, and for the reactor's own thread.
  expect_right(comm, DataType::float32, Op::avg, 1'300'003, true);
  expect_right(comm, DataType::float16, Op::avg, 2'200'003, false);
}

struct Setting {
  Engine engine;
  bool as_nobody;
};

class AllReduce : public testing::TestWithParam<Setting> {};

TEST_P(AllReduce, IsRightForEveryTypeOpCountAndGroup) {
  const Setting setting = GetParam();
  if (setting.as_nobody && ::getuid() != 0) GTEST_SKIP() << "only root can become nobody";
  for (int peers = sanitized ? 3 : 1; peers <= (sanitized ? 3 : 8); ++peers) {
    Cluster cluster;
    cluster.options.engine = setting.engine;
    // Each size of group runs the ring as one user, and the cost model's choice as the other.
    if ((peers % 2 == 0) == setting.as_nobody) cluster.options.algorithm = Algorithm::ring;
    cluster.adjust = [&](int, JoinOptions&) {
      if (setting.as_nobody) become_nobody();
    };
    cluster.spawn_group(peers, [&](Communicator& comm) {
      EXPECT_EQ(comm.statistics().engine, setting.engine);
      expect_every_type_and_op(comm);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(
    , AllReduce,
    testing::Values(Setting{Engine::io_uring, false}, Setting{Engine::io_uring, true},
                    Setting{Engine::epoll, false}, Setting{Engine::epoll, true}),
    [](const auto& entry) {
      return std::string(entry.param.engine == Engine::epoll ? "epoll" : "io_uring") +
             (entry.param.as_nobody ? "_as_nobody" : "");
    });

TEST(SameBits, OnEveryPeerAndInEveryRunWithEveryAlgorithm) {
  for (const Algorithm algorithm : {Algorithm::ring, Algorithm::doubling, Algorithm::halving,
                                    Algorithm::tree, Algorithm::direct}) {
    Cluster cluster;
    cluster.options.algorithm = algorithm;
    cluster.spawn_group(6, [](Communicator& comm) {
      std::mt19937 random(comm.rank());
      std::normal_distribution<float> normal;
      std::vector<float> input(40'001);
      for (float& value : input) value = normal(random) * std::exp(8 * normal(random));
      std::vector<float> first(input.size());
      std::vector<float> second(input.size());
      comm.all_reduce(borrow(input), borrow_mut(first), Op::sum).wait().value();
      comm.all_reduce(borrow(input), borrow_mut(second), Op::sum).wait().value();
      comm.broadcast(borrow_mut(second), 3).wait().value();
      EXPECT_TRUE(first == second);
      expect_right(comm, DataType::float16, Op::avg, 5001, true);
    });
  }
}

TEST(Ownership, ABufferComesBackWithTheResultOrTheError) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    auto gradients = Buffer<float>::allocate(1 << 20).value();
    const float* memory = gradients.data();
    std::fill(gradients.begin(), gradients.end(), comm.rank() == 0 ? 1.0F : 2.0F);
    auto [averaged, report] = comm.all_reduce(std::move(gradients), Op::avg).wait();
    EXPECT_EQ(averaged.data(), memory);
    EXPECT_EQ(std::count(averaged.begin(), averaged.end(), 1.5F), 1 << 20);
    EXPECT_EQ(report.value().peers(), 2U);
    EXPECT_EQ(report.value().bytes_sent, 4U << 20);
    EXPECT_EQ(report.value().bytes_received, 4U << 20);

    auto [intact, refusal] = comm.all_reduce(std::move(averaged), Op::bit_or).wait();
    EXPECT_TRUE(fails(refusal, ErrorCode::invalid_argument, {"bit_or", "float32"}));
    EXPECT_EQ(std::count(intact.begin(), intact.end(), 1.5F), 1 << 20);
  });
}

TEST(Ownership, OverlappingBorrowsAreRefusedUntilTheFirstIsWaitedFor) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<int> data(100, 1);
    std::vector<int> out(20);
    Pending first = comm.all_reduce(borrow_mut(data.data(), 60), Op::sum);
    for (const Result<Report>& refused :
         {comm.all_reduce(borrow_mut(&data[59], 10), Op::sum).wait(),
          comm.all_reduce(borrow(data.data(), 20), borrow_mut(out), Op::sum).wait()}) {
      EXPECT_TRUE(fails(refused, ErrorCode::invalid_argument, {"overlaps"}));
    }
    Pending reader = comm.all_reduce(borrow(&data[60], 10), borrow_mut(out.data(), 10), Op::sum);
    EXPECT_TRUE(
        succeeds(comm.all_reduce(borrow(&data[60], 10), borrow_mut(&out[10], 10), Op::sum).wait()));
    EXPECT_TRUE(succeeds(std::move(first).wait()));
    EXPECT_TRUE(succeeds(comm.all_reduce(borrow_mut(&data[59], 1), Op::sum).wait()));
    EXPECT_EQ(data[59], 4);
  });
}

TEST(Ownership, DroppingWaitsAndABorrowedBufferOutlivesItsOwner) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    Trial dropped({.count = 2'000'000}, comm);
    (void)dropped.submit(comm);
    EXPECT_TRUE(dropped.has_result());

    std::optional buffer = Buffer<float>::allocate(4 << 20).value();
    if (comm.rank() == 1) cluster.await_flag(0);
    Pending pending = comm.all_reduce(borrow_mut(*buffer), Op::sum);
    buffer.reset();
    cluster.flags[0] = 1;
    // Closing waits for it, and it can still be asked afterwards.
    { const Communicator closing = std::move(comm); }
    EXPECT_TRUE(pending.ready());
    EXPECT_TRUE(succeeds(std::move(pending).wait()));
  });
}

TEST(Concurrency, ManyInFlightEndInAnyOrderOfWaiting) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    std::deque<Trial> trials;
    std::vector<Pending> pending;
    std::mt19937 random(5);
    for (std::uint32_t seed = 0; seed < 300; ++seed) {
      const Spec spec{.count = random() % (seed % 40 == 0 ? 1'500'000 : 5000),
                      .in_place = seed % 3 != 0,
                      .seed = seed};
      pending.push_back(trials.emplace_back(spec, comm).submit(comm));
    }
    if (comm.rank() == 1) std::reverse(pending.begin(), pending.end());
    for (Pending& call : pending) EXPECT_TRUE(succeeds(std::move(call).wait()));
    for (const Trial& trial : trials) EXPECT_TRUE(trial.has_result());
  });
}

TEST(Concurrency, ASmallOperationEndsWhileNobodyWaitsForIt) {
  Cluster cluster;
  cluster.spawn_group(4, [](Communicator& comm) {
    Trial trial({.count = 100'000}, comm);
    const Pending pending = trial.submit(comm);
    eventually([&] { return pending.ready(); });
    EXPECT_TRUE(trial.has_result());
  });
}

TEST(Concurrency, SeveralCommunicatorsShareAProcessWithTheirMaster) {
  const Master master = Master::start({.listen = "localhost:0"}).value();
  std::vector<std::jthread> peers;
  for (std::uint32_t index = 0; index < 6; ++index) {
    peers.emplace_back([&, index] {
      auto comm = Communicator::join({.master = master.address(),
                                      .min_peers = 3,
                                      .group = std::to_string(index % 2),
                                      .port = 0})
                      .value();
      for (const std::size_t count : {3, 30'000, 1'200'000}) {
        Trial trial({.count = count, .seed = index % 2}, comm);
        EXPECT_TRUE(succeeds(trial.submit(comm).wait()));
        EXPECT_TRUE(trial.has_result());
      }
    });
  }
}

TEST(Concurrency, ABatchRunsEveryBuffer) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::vector<std::vector<int>> buffers(50, std::vector<int>(100'000, comm.rank() + 1));
    std::vector<BorrowMut> borrows;
    borrows.reserve(buffers.size());
    for (auto& buffer : buffers) borrows.push_back(borrow_mut(buffer));
    for (const auto& outcome : comm.all_reduce_batch(borrows, Op::sum, 3))
      EXPECT_TRUE(succeeds(outcome));
    for (const auto& buffer : buffers)
      EXPECT_EQ(std::count(buffer.begin(), buffer.end(), 3), 100'000);
    // Three in flight fit into one chunk of the pool; all fifty would take ten.
    EXPECT_EQ(comm.statistics().undo_bytes, 2U << 20);

    borrows[10].type = DataType::float32;
    const auto outcomes = comm.all_reduce_batch(borrows, Op::bit_or, 3);
    ASSERT_EQ(outcomes.size(), 50U);
    EXPECT_TRUE(succeeds(outcomes[9]));
    EXPECT_TRUE(fails(outcomes[10], ErrorCode::invalid_argument, {"bit_or"}));
    EXPECT_TRUE(succeeds(outcomes[12]));
    EXPECT_TRUE(fails(outcomes[13], ErrorCode::invalid_argument, {"not started"}));
  });
}

TEST(Large, MoreThanFourGibibytesAndTwoToTheThirtyTwoElements) {
  if (sanitized) GTEST_SKIP() << "the sanitizers' shadow memory would not fit";
  constexpr std::size_t count = (std::size_t{1} << 32) + 12345;
  constexpr std::size_t stride = 1'000'003;
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    // The input is mostly the kernel's zero page, so only the output takes memory.
    auto* input =
        static_cast<std::uint8_t*>(::mmap(nullptr, count, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    auto* output =
        static_cast<std::uint8_t*>(::mmap(nullptr, count, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    ::madvise(output, count, MADV_HUGEPAGE);
    const auto mark = [](std::size_t index) {
      return static_cast<std::uint8_t>(index / stride % 80 + 1);
    };
    for (std::size_t back = 1; back <= count; back += stride)
      input[count - back] = mark(back) * (comm.rank() + 1);
    comm.all_reduce(borrow(input, count), borrow_mut(output, count), Op::sum).wait().value();
    std::size_t wrong = 0;
    for (std::size_t back = 1; back <= count; back += stride) {
      wrong += std::exchange(output[count - back], 0) != 3 * mark(back);
    }
    EXPECT_EQ(wrong, 0U);
    EXPECT_TRUE(output[0] == 0 && std::memcmp(output, output + 1, count - 1) == 0);
  });
}

}  // namespace
}  // namespace ferrule::test
