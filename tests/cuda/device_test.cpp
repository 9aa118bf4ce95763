// Device buffers between real processes. These run on the mock, and on a GPU if there is one.
#include "tests/cuda/device.h"

#include <sys/wait.h>

#include <cmath>

#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

constexpr std::size_t many = sanitized ? 600'001 : 3'000'001;

void run_on_device(Communicator& comm, Trial& trial) {
  auto buffer = to_device(trial.memory());
  trial.lend_from_device(buffer.device_data());
  ASSERT_TRUE(succeeds(trial.submit(comm).wait()));
  trial.memory() = to_host(buffer);
}

TEST_F(Device, EveryCollectiveMixesWithHostPeers) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.options.reactors = transport == Transport::tcp ? 1 : 2;
    cluster.spawn_group(3, [](Communicator& comm) {
      std::uint32_t seed = 0;
      for (const Collective collective : all_collectives) {
        for (const std::size_t count :
             {std::size_t{0}, std::size_t{3}, std::size_t{5000}, many / 4}) {
          for (const bool in_place : {false, true}) {
            ++seed;
            Trial trial(
                {collective, count, in_place, seed % 3 == 0, static_cast<int>(seed % 3), seed},
                comm);
            if (comm.rank() == 1) {
              ASSERT_TRUE(succeeds(trial.submit(comm).wait()));
            } else {
              run_on_device(comm, trial);
            }
            ASSERT_TRUE(trial.has_result());
          }
        }
      }
    });
  }
}

TEST_F(Device, QuantisedCallsGiveTheBitsOfHostBuffers) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    for (const std::size_t count : {std::size_t{700}, many / 5}) {
      std::vector<float> input(count);
      for (std::size_t index = 0; index < count; ++index) {
        input[index] = std::sin(static_cast<float>(index) + 7.0F * static_cast<float>(comm.rank()));
      }
      const Quantization ways[] = {
          {}, {Codec::int8}, {Codec::int4_zero_point}, {Codec::bf16}, {.top_k = 0.03}};
      for (Quantization way : ways) {
        const Codec codec = way.codec;
        std::vector<float> values = input;
        std::vector<float> lost(codec == Codec::none && way.top_k == 0 ? 0 : count, 0.001F);
        auto on_device = to_device(values);
        auto lost_on_device = to_device(lost);
        const auto average = [&](BorrowMut data, BorrowMut residual) {
          way.residual = residual;
          comm.all_reduce(data, Op::avg, {.quantize = way}).wait().value();
        };
        // The second round starts from what the first has lost.
        for (int round = 0; round < 2; ++round) {
          average(borrow_mut(values), borrow_mut(lost));
          average(borrow_mut(on_device), borrow_mut(lost_on_device));
        }
        EXPECT_TRUE(to_host(on_device) == values) << name_of(codec);
        EXPECT_TRUE(to_host(lost_on_device) == lost) << name_of(codec);
      }
    }
  });
}

TEST_F(Device, OneCallMixesHostAndDeviceAndOwnsItsBuffer) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    for (const std::size_t count : {std::size_t{5}, many}) {
      const auto input = ramp(count, comm.rank() + 1);
      auto sum = DeviceBuffer<std::uint32_t>::allocate(count).value();
      comm.all_reduce(borrow(input), borrow_mut(sum), Op::sum).wait().value();
      auto [twice, report] = comm.all_reduce(std::move(sum), Op::sum).wait();
      EXPECT_TRUE(succeeds(report));
      std::vector<std::uint32_t> output(count);
      Pending pending = comm.all_reduce(borrow(twice), borrow_mut(output), Op::sum);
      twice = DeviceBuffer<std::uint32_t>::allocate(1).value();  // The loan keeps the memory.
      std::move(pending).wait().value();
      EXPECT_TRUE(output == ramp(count, 12));
    }
  });
}

TEST_F(Device, MessagesGoToAHostPeerAndToOneself) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    auto sent = to_device(ramp(many, comm.rank() + 1));
    auto own = DeviceBuffer<std::uint32_t>::allocate(many).value();
    auto theirs = DeviceBuffer<std::uint32_t>::allocate(many).value();
    std::vector<std::uint32_t> on_host(many);
    const int other = 1 - comm.rank();
    const Send sends[] = {{borrow(sent), comm.rank()}, {borrow(sent), other}};
    const Receive receives[] = {{borrow_mut(own), comm.rank()},
                                {other == 0 ? borrow_mut(on_host) : borrow_mut(theirs), other}};
    for (const auto& outcome : comm.exchange(sends, receives)) EXPECT_TRUE(succeeds(outcome));
    EXPECT_TRUE(to_host(own) == ramp(many, comm.rank() + 1));
    EXPECT_TRUE((other == 0 ? on_host : to_host(theirs)) == ramp(many, other + 1));
  });
}

TEST_F(Device, ACallStartsBehindItsStreamAndHoldsUpNoOtherStream) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    // Whatever CUDA sets up on first use, it does not have to while a stream is held.
    expect_device_sum(comm, many);
    auto produced = ramp(many, comm.rank() + 1);
    const OnDevice on_device;
    EXPECT_CUDA(cuMemHostRegister(produced.data(), many * 4, 0));
    auto buffer = to_device(ramp(many, 77));
    auto message = to_device(ramp(100, comm.rank() + 1));
    {
      HeldStream held;
      EXPECT_CUDA(cuMemcpyHtoDAsync(address_of(buffer.device_data()), produced.data(), many * 4,
                                    held.stream));
      Pending pending = comm.all_reduce(borrow_mut(buffer), Op::sum, {.stream = held.stream});
      Pending passing = comm.rank() == 0 ? comm.send({borrow(message), 1})
                                         : comm.receive({borrow_mut(message), 0});
      std::move(passing).wait().value();
      EXPECT_FALSE(pending.ready());
      held.open();
      std::move(pending).wait().value();
    }
    EXPECT_TRUE(to_host(buffer) == ramp(many, 3));
    EXPECT_EQ(to_host(message), ramp(100, 1));
    EXPECT_CUDA(cuMemHostUnregister(produced.data()));
  });
}

TEST_F(Device, ManySmallMessagesMayWaitForOneStream) {
  constexpr std::size_t messages = 300;
  constexpr std::size_t words = 64 << 10;
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_device_sum(comm, many);
    const auto sent = ramp(messages * words, 3);
    auto buffer = DeviceBuffer<std::uint32_t>::allocate(sent.size()).value();
    HeldStream held;
    std::vector<Pending> calls;
    for (std::size_t at = 0; at < sent.size(); at += words) {
      calls.push_back(comm.rank() == 0
                          ? comm.send({borrow(sent.data() + at, words), 1})
                          : comm.receive({borrow_device_mut(buffer.device_data() + at, words), 0},
                                         {.stream = held.stream}));
    }
    if (comm.rank() == 1)
      eventually([&] { return comm.statistics().staging_bytes >= sent.size() * 4; });
    held.open();
    for (Pending& call : calls) EXPECT_TRUE(succeeds(std::move(call).wait()));
    EXPECT_TRUE(comm.rank() == 0 || to_host(buffer) == sent);
  });
}

TEST_F(Device, AForkedChildIsRefused) {
  Cluster cluster;
  cluster.spawn_group(1, [](Communicator& comm) {
    auto buffer = to_device(ramp(9, 1));
    auto state = SharedState::create({{"weights", borrow_mut(buffer)}}).value();
    const pid_t child = ::fork();
    if (child == 0) {
      const bool refused =
          fails(comm.sync(state), ErrorCode::closed, {"parent"}) &&
          fails(comm.all_reduce(borrow_mut(buffer), Op::sum).wait(), ErrorCode::closed, {"parent"});
      ::_exit(refused ? 0 : 1);
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    expect_device_sum(comm, 9);
  });
}

TEST_F(Device, AStreamThatNeverEndsCannotHangACall) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    // The first call pins memory, and for that a driver may wait for all streams.
    expect_device_sum(comm, 9);
    auto buffer = to_device(ramp(many, 1));
    auto state = SharedState::create({{"weights", borrow_mut(buffer)}}).value();
    {
      const HeldStream held;
      const CallOptions brief{.timeout = 200ms, .stream = held.stream};
      EXPECT_TRUE(
          fails(comm.all_reduce(borrow_mut(buffer), Op::sum, brief).wait(), ErrorCode::timeout));
      comm.barrier(retry).wait().value();
      EXPECT_TRUE(fails(comm.sync(state, {.timeout = 50ms, .stream = held.stream}),
                        ErrorCode::timeout, {"the stream's work"}));
    }
    EXPECT_TRUE(to_host(buffer) == ramp(many, 1));
  });
}

TEST_F(Device, InputAndResidualAreRestoredWhenAPeerDiesAndARetryIsRight) {
  for (const OnPeerLoss policy : {OnPeerLoss::fail, OnPeerLoss::retry}) {
    Cluster cluster;
    cluster.options.reactors = 2;
    const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 4 * many, true});
    const auto peers = cluster.spawn_group(3, [policy](Communicator& comm) {
      const std::vector<float> input(3 * many, static_cast<float>(comm.rank() + 1));
      const std::vector<float> lost(input.size(), policy == OnPeerLoss::fail ? 0.3F : 0);
      auto buffer = to_device(input);
      auto residual = to_device(lost);
      const CallOptions options{.on_peer_loss = policy,
                                .quantize = {Codec::bf16, {}, borrow_mut(residual)}};
      const auto outcome = comm.all_reduce(borrow_mut(buffer), Op::sum, options).wait();
      if (policy == OnPeerLoss::fail) {
        EXPECT_TRUE(fails(outcome, ErrorCode::peer_lost));
        EXPECT_TRUE(to_host(buffer) == input);
      } else {
        EXPECT_EQ(outcome.value().attempts, 2U);
        EXPECT_TRUE(to_host(buffer) == std::vector<float>(input.size(), 3));
      }
      EXPECT_TRUE(to_host(residual) == lost);
    });
    cluster.await_flag(0);
    cluster.kill(peers[2]);
  }
}

TEST_F(Device, AResumedCallKeepsWhatWasFinished) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 16 << 20, true});
  const auto peers = cluster.spawn_group(3, [](Communicator& comm) {
    auto buffer = to_device(ramp(8'000'000, comm.rank() + 1));
    const Report report =
        comm.all_reduce(borrow_mut(buffer), Op::sum, {OnPeerLoss::resume}).wait().value();
    std::vector<std::uint32_t> sums = ramp(buffer.size(), 3);
    for (const auto& [offset, count, contributors] : report.ranges) {
      for (std::size_t index = offset; index < offset + count; ++index) {
        sums[index] *= contributors->size() == 3 ? 2 : 1;
      }
    }
    EXPECT_GT(report.ranges.size(), 1U);
    EXPECT_TRUE(to_host(buffer) == sums);
    EXPECT_EQ(comm.statistics().undo_bytes, 0U);
  });
  cluster.await_flag(0);
  cluster.kill(peers[2]);
}

TEST_F(Device, StatesHashAsOnTheHostAndMoveBothWays) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    const bool on_device = comm.rank() == 0;
    for (const int winner : {0, 1}) {
      const bool wins = comm.rank() == winner;
      auto weights = ramp(many, wins ? 5 : 6);
      auto bias = ramp(9, wins ? 5 : 6);
      auto step = ramp(2, wins ? 5 : 6);
      auto device_weights = to_device(weights);
      auto device_bias = to_device(bias);
      const std::vector<Tensor> tensors{
          {"weights", on_device ? borrow_mut(device_weights) : borrow_mut(weights)},
          {"bias", on_device ? borrow_mut(device_bias) : borrow_mut(bias)},
          {"step", borrow_mut(step)}};
      auto state = SharedState::create(tensors, wins ? 9 : 1).value();
      EXPECT_EQ(comm.sync(state).value().diverged.size(), wins ? 0U : 3U);
      EXPECT_TRUE((on_device ? to_host(device_weights) : weights) == ramp(many, 5));
      EXPECT_EQ(on_device ? to_host(device_bias) : bias, ramp(9, 5));
      EXPECT_EQ(step, ramp(2, 5));
      const SyncReport again = comm.sync(state).value();
      EXPECT_EQ(again.bytes_sent + again.bytes_received, 0U);
    }
  });
}

TEST_F(Device, RevisionsArePublishedFromAndIntoDeviceMemory) {
  Cluster cluster;
  cluster.spawn([&] {
    constexpr std::size_t count = 300'001;
    auto theirs = to_device(ramp(count, 3));
    auto ours = to_device(ramp(count, 1));
    std::vector<std::uint32_t> their_bias(5, 7);
    std::vector<std::uint32_t> our_bias(5);
    const SharedState published =
        SharedState::create({{"matrix", borrow_mut(theirs)}, {"bias", borrow_mut(their_bias)}}, 4)
            .value();
    SharedState state =
        SharedState::create({{"matrix", borrow_mut(ours)}, {"bias", borrow_mut(our_bias)}}).value();
    const TopicOptions options{.master = cluster.options.master};
    Publisher publisher = Publisher::open(published, options).value();
    Subscriber subscriber = Subscriber::open(state, options).value();
    publisher.publish(published).value();
    ASSERT_TRUE(subscriber.update(state, {.timeout = 60s}).value());
    EXPECT_TRUE(to_host(ours) == ramp(count, 3) && our_bias == their_bias);
    EXPECT_EQ(state.revision(), 4U);
  });
}

TEST_F(Device, AStateIsHashedWhileItMoves) {
  constexpr std::size_t words = 3 << 20;
  for (const int winner : {0, 1}) {
    Cluster cluster;
    cluster.spawn_group(2, [winner](Communicator& comm) {
      const bool on_device = comm.rank() == 0;
      const bool wins = comm.rank() == winner;
      auto weights = ramp(words, wins ? 5 : 6);
      auto device_weights = to_device(weights);
      const Tensor tensor{"weights", on_device ? borrow_mut(device_weights) : borrow_mut(weights)};
      auto state = SharedState::create({tensor}, wins ? 9 : 1).value();
      const SyncReport report = comm.sync(state).value();
      EXPECT_EQ(report.bytes_received, wins ? 0 : words * 4);
      EXPECT_TRUE((on_device ? to_host(device_weights) : weights) == ramp(words, 5));
      EXPECT_EQ(comm.sync(state).value().hash, report.hash);
    });
  }
}

TEST_F(Device, SeveralDevicesWorkAndTheCurrentOneStays) {
  if (devices < 2) GTEST_SKIP() << "there is one CUDA device";
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    for (const int current : {1, 0}) {
      const OnDevice on_device(current);
      for (const int device : {0, 1}) expect_device_sum(comm, 100'000, device);
      EXPECT_EQ(current_context(), on_device.context);
    }
    const auto input = to_device(ramp(9, 1), 0);
    auto output = to_device(ramp(9, 1), 1);
    EXPECT_TRUE(fails(comm.all_reduce(borrow(input), borrow_mut(output), Op::sum).wait(),
                      ErrorCode::invalid_argument, {"output is on device 1", "on device 0"}));
  });
}

TEST_F(Device, PinnedMemoryIsBounded) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_device_sum(comm, sanitized ? many : 64 << 20);
    EXPECT_GT(comm.statistics().pinned_bytes, 0U);
    EXPECT_LE(comm.statistics().pinned_bytes, comm.statistics().staging_bytes);
    EXPECT_LE(comm.statistics().staging_bytes, 32U << 20);
  });
}

void expect_refusal(ErrorCode code, std::string_view cause,
                    const std::function<Pending(Communicator&)>& call) {
  Cluster cluster;
  cluster.spawn_group(3, [&](Communicator& comm) {
    if (comm.rank() < 2) return expect_to_outlive_rank_2(comm, 8);
    EXPECT_TRUE(fails(call(comm).wait(), code, {cause, "has left the group"}));
    EXPECT_TRUE(fails(comm.barrier().wait(), ErrorCode::outcome_unknown, {cause}));
  });
}

TEST_F(Device, AWrongPointerOrStreamIsNamedAndTheOthersGoOn) {
  constexpr ErrorCode code = ErrorCode::invalid_argument;
  std::vector<std::uint32_t> values(8);
  expect_refusal(code, "the input is lent as device memory", [&](Communicator& comm) {
    return comm.all_reduce(borrow_device_mut(values.data(), 8), Op::sum, retry);
  });
  expect_refusal(code, "the buffer is lent as host memory", [&](Communicator& comm) {
    return comm.receive({borrow_mut(to_device(values).device_data(), 8)});
  });
  expect_refusal(code, "CUDA graph", [&](Communicator& comm) {
    auto buffer = to_device(values);
    const OwnStream own;
    EXPECT_CUDA(cuStreamBeginCapture(own.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    Pending pending = comm.all_reduce(borrow_mut(buffer), Op::sum, {.stream = own.stream});
    // The refusal has not spoiled the capture.
    CUgraph graph = nullptr;
    EXPECT_CUDA(cuStreamEndCapture(own.stream, &graph));
    EXPECT_CUDA(cuGraphDestroy(graph));
    return pending;
  });
}

TEST_F(Device, AllocationFailsClearly) {
  Cluster cluster;
  cluster.spawn([] {
    EXPECT_TRUE(
        fails(DeviceBuffer<float>::allocate(1ULL << 45), ErrorCode::system, {"out of memory"}));
    EXPECT_TRUE(fails(DeviceBuffer<float>::allocate(1, 999), ErrorCode::system, {"device 999"}));
    EXPECT_EQ(current_context(), nullptr);
  });
}

TEST(NoDevice, IsAClearErrorAndTheOthersGoOn) {
  std::vector<std::uint32_t> values(8);
  expect_refusal(ErrorCode::system, "CUDA cannot", [&](Communicator& comm) {
    ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT_TRUE(fails(DeviceBuffer<float>::allocate(1), ErrorCode::system, {"CUDA cannot"}));
    return comm.all_reduce(borrow_device_mut(values.data(), 8), Op::sum, retry);
  });
}

}  // namespace
}  // namespace ferrule::test
