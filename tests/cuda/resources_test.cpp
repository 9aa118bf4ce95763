// What the blocking path takes from the driver, and when: contexts, pins and streams.
#include <sys/mman.h>

#include <thread>

#include "tests/cuda/device.h"
#include "tests/cuda/mock/controls.h"

namespace ferrule::test {
namespace {

constexpr long mebibyte = 1 << 20;
constexpr std::size_t some_slices = 600'001;

const CudaMockControls& counts() { return *cuda_mock_controls(); }

/// Rank 0 sends that many messages from the host, and rank 1 receives them on the device.
struct Messages {
  static constexpr std::size_t words_each = 64 << 10;

  Messages(Communicator& comm, std::size_t count, CudaStream stream)
      : sent(ramp(count * words_each, 3)),
        received(DeviceBuffer<std::uint32_t>::allocate(sent.size()).value()) {
    for (std::size_t at = 0; at < sent.size(); at += words_each) {
      calls.push_back(
          comm.rank() == 0
              ? comm.send({borrow(sent.data() + at, words_each), 1})
              : comm.receive({borrow_device_mut(received.device_data() + at, words_each), 0},
                             {.stream = stream}));
    }
  }

  void expect_delivery(const Communicator& comm) {
    for (Pending& call : calls) EXPECT_TRUE(succeeds(std::move(call).wait()));
    EXPECT_TRUE(comm.rank() == 0 || to_host(received) == sent);
  }

  std::vector<std::uint32_t> sent;
  DeviceBuffer<std::uint32_t> received;
  std::vector<Pending> calls;
};

void sync_and_publish_on_device_2(Communicator& comm, const std::string& master) {
  auto weights = to_device(ramp(some_slices, comm.rank() + 1), 2);
  auto state = SharedState::create({{"weights", borrow_mut(weights)}}, 5 - comm.rank()).value();
  EXPECT_TRUE(succeeds(comm.sync(state)));
  EXPECT_TRUE(to_host(weights) == ramp(some_slices, 1));

  auto copy = to_device(ramp(some_slices, 9), 2);
  auto followed = SharedState::create({{"weights", borrow_mut(copy)}}).value();
  const TopicOptions options{.master = master, .topic = std::to_string(comm.rank())};
  Publisher publisher = Publisher::open(state, options).value();
  Subscriber subscriber = Subscriber::open(followed, options).value();
  publisher.publish(state).value();
  EXPECT_TRUE(subscriber.update(followed, {.timeout = 60s}).value());
  EXPECT_TRUE(to_host(copy) == ramp(some_slices, 1));
}

TEST(Contexts, OnlyTheDeviceOfTheMemoryGetsOneAndTheThreadKeepsNone) {
  for (const bool hidden : {false, true}) {
    Cluster cluster;
    for (int index = 0; index < 2; ++index) {
      cluster.spawn([&] {
        cuda_mock_controls()->hide_contexts = hidden;
        {
          Communicator comm = Communicator::join(cluster.options_for(index, 2)).value();
          expect_device_sum(comm, some_slices, 2);
          sync_and_publish_on_device_2(comm, cluster.options.master);
        }
        EXPECT_EQ(cu().cuCtxPopCurrent(nullptr), CUDA_ERROR_INVALID_CONTEXT);
        for (int device = 0; device < cuda_mock_max_devices; ++device) {
          EXPECT_EQ(counts().contexts_created[device], device == 2 ? 1 : 0) << device;
        }
      });
    }
  }
}

TEST(Contexts, HostBuffersNeedNoCallOfTheDriver) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_working(comm);
    EXPECT_EQ(counts().driver_calls, 0);
  });
}

TEST(Pinning, AllIsPinnedAndAllStreamsAreMadeBeforeTheFirstCallReturns) {
  for (const auto& [reactors, mebibytes] : {std::pair{1, 18}, {2, 34}, {8, 66}}) {
    Cluster cluster;
    cluster.options.reactors = reactors;
    cluster.spawn_group(2, [bytes = mebibytes * mebibyte](Communicator& comm) {
      auto buffer = to_device(ramp(9, 1));
      Pending first = comm.all_reduce(borrow_mut(buffer), Op::sum);
      const long pins = counts().pins;
      const long streams = counts().streams_created;
      EXPECT_EQ(counts().pinned_bytes, bytes);
      EXPECT_GT(streams, 0);
      EXPECT_TRUE(succeeds(std::move(first).wait()));

      expect_device_sum(comm, some_slices);
      Messages(comm, 80, nullptr).expect_delivery(comm);
      EXPECT_EQ(counts().pins, pins);
      EXPECT_EQ(counts().streams_created, streams);
      EXPECT_EQ(counts().made_off_main_thread, 0);
      EXPECT_EQ(comm.statistics().pinned_bytes, static_cast<std::uint64_t>(bytes));
    });
  }
}

TEST(Pinning, ARefusalLeadsToPageableCopies) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    cuda_mock_controls()->refuse_pinning = true;
    expect_device_sum(comm, some_slices);
    Messages(comm, 3, nullptr).expect_delivery(comm);
    auto weights = to_device(ramp(some_slices, comm.rank() + 1));
    auto state = SharedState::create({{"weights", borrow_mut(weights)}}, 5 - comm.rank()).value();
    EXPECT_TRUE(succeeds(comm.sync(state)));
    EXPECT_TRUE(to_host(weights) == ramp(some_slices, 1));
    EXPECT_GT(counts().pageable_copies, 0);
    EXPECT_EQ(counts().pageable_copies, counts().copies_started);
    EXPECT_EQ(comm.statistics().pinned_bytes, 0U);
  });
}

TEST(Pinning, MessagesLeaveHalfOfTheSlotsAndTheirPageableOnesAreFreed) {
  static constexpr long pinned_slots = 32;
  static constexpr long count = 96;
  Cluster cluster;
  cluster.options.peer_timeout = 1s;
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_device_sum(comm, some_slices);
    const std::uint64_t at_rest = comm.statistics().staging_bytes;
    HeldStream held;
    Messages messages(comm, count, held.stream);
    // This one comes behind the others, which by then all lie in slots.
    int last = 0;
    EXPECT_TRUE(succeeds((comm.rank() == 0 ? comm.send({borrow(&last, 1), 1})
                                           : comm.receive({borrow_mut(&last, 1), 0}))
                             .wait()));
    expect_device_sum(comm, some_slices);
    EXPECT_EQ(counts().pageable_copies, 0);
    EXPECT_TRUE(comm.rank() == 0 || comm.statistics().staging_bytes > at_rest);

    held.open();
    messages.expect_delivery(comm);
    EXPECT_EQ(counts().pageable_copies, comm.rank() == 1 ? count - pinned_slots / 2 : 0);
    eventually([&] { return comm.statistics().staging_bytes <= at_rest; });
    EXPECT_EQ(counts().pinned_bytes, 18 * mebibyte);
    comm.barrier().wait().value();
  });
}

TEST(Pinning, AForkedChildDoesNotGetPinnedMemory) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    expect_device_sum(comm, some_slices);
    const auto slots_are_mapped = [] {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return ::msync(reinterpret_cast<void*>(counts().last_pin_address.load()), 1, MS_ASYNC) == 0;
    };
    EXPECT_TRUE(slots_are_mapped());
    const pid_t child = ::fork();
    if (child == 0) ::_exit(slots_are_mapped() ? 1 : 0);
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    expect_device_sum(comm, some_slices);
  });
}

TEST(BlockingPath, GetsThroughBothTrapsWhileAnotherThreadLoadsKernels) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    cuda_mock_controls()->blocking_calls = true;
    cuda_mock_controls()->one_queue = true;
    std::atomic<bool> done{false};
    std::thread loader([&] {
      const OnDevice on_device;
      for (CUmodule module = nullptr; !done; std::this_thread::sleep_for(1ms)) {
        EXPECT_CUDA(cuModuleLoadData(&module, ""));
      }
    });
    for (int call = 0; call < 3; ++call) expect_device_sum(comm, some_slices);
    Messages(comm, 8, nullptr).expect_delivery(comm);
    done = true;
    loader.join();
  });
}

TEST(BlockingPath, DoesNotSpoilTheCaptureOfAnotherStream) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    auto buffer = to_device(ramp(some_slices, comm.rank() + 1));
    const OwnStream captured;
    const OwnStream other;
    EXPECT_CUDA(cuStreamBeginCapture(captured.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_TRUE(
        succeeds(comm.all_reduce(borrow_mut(buffer), Op::sum, {.stream = other.stream}).wait()));
    CUgraph graph = nullptr;
    EXPECT_CUDA(cuStreamEndCapture(captured.stream, &graph));
    EXPECT_TRUE(to_host(buffer) == ramp(some_slices, 3));
  });
}

}  // namespace
}  // namespace ferrule::test
