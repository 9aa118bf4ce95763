// That the mock is as strict as it claims, since the other tests prove nothing where it is not.
#include <thread>

#include "tests/cuda/device.h"
#include "tests/cuda/mock/controls.h"

namespace ferrule::test {
namespace {

void in_own_process(const std::function<void()>& body) {
  Cluster cluster;
  cluster.spawn(body);
}

/// A thread with device 0 as its current one, which is joined at the end of the scope.
std::jthread on_other_thread(const std::function<void()>& body) {
  return std::jthread([body] {
    const OnDevice on_device;
    body();
  });
}

void await_blocked_calls(long count) {
  eventually([&] { return cuda_mock_controls()->blocked_calls == count; });
}

TEST(Mock, DeviceMemoryFaultsWhenTheHostTouchesIt) {
  EXPECT_DEATH(
      {
        auto buffer = DeviceBuffer<int>::allocate(1).value();
        *static_cast<volatile int*>(buffer.device_data()) = 1;
      },
      "");
}

TEST(Mock, ACallNeedsAStartedDriverAContextAndNoFork) {
  in_own_process([] {
    CUdeviceptr address = 0;
    EXPECT_EQ(::cuMemAlloc(&address, 1), CUDA_ERROR_NOT_INITIALIZED);
    EXPECT_EQ(cu().cuMemAlloc(&address, 1), CUDA_ERROR_INVALID_CONTEXT);
    const OnDevice on_device;
    std::thread([&] {
      EXPECT_EQ(cu().cuMemAlloc(&address, 1), CUDA_ERROR_INVALID_CONTEXT);
    }).join();
    const pid_t child = ::fork();
    if (child == 0) ::_exit(cu().cuInit(0));
    int status = 0;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED);
  });
}

TEST(Mock, ACopyKeepsToOnePinAndAFlagNeedsAMappedOne) {
  in_own_process([] {
    const OwnStream own;
    std::vector<std::uint32_t> host(4096);
    const auto buffer = to_device(host);
    const CUdeviceptr device = address_of(buffer.device_data());
    EXPECT_CUDA(cuMemHostRegister(host.data(), 8192, 0));
    EXPECT_CUDA(cuMemHostRegister(&host[2048], 8192, CU_MEMHOSTREGISTER_DEVICEMAP));
    EXPECT_EQ(cu().cuMemcpyHtoDAsync(device, host.data(), 8193, own.stream),
              CUDA_ERROR_INVALID_VALUE);

    CUdeviceptr word = 0;
    EXPECT_EQ(cu().cuMemHostGetDevicePointer(&word, host.data(), 0), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cu().cuStreamWriteValue32(own.stream, address_of(host.data()), 1, 0),
              CUDA_ERROR_INVALID_VALUE);
    EXPECT_CUDA(cuMemHostGetDevicePointer(&word, &host[2048], 0));
    EXPECT_CUDA(cuStreamWriteValue32(own.stream, word, 2, 0));
    // The comparison is cyclic, so 2 is past this value.
    EXPECT_CUDA(cuStreamWaitValue32(own.stream, word, 0xffff'fff0, CU_STREAM_WAIT_VALUE_GEQ));
    EXPECT_CUDA(cuMemHostUnregister(&host[2048]));
    EXPECT_EQ(host[2048], 2U);
    EXPECT_CUDA(cuMemHostUnregister(host.data()));
  });
}

TEST(Mock, PageableMemoryIsReadAtTheCallAndWrittenBeforeItReturns) {
  in_own_process([] {
    const auto buffer = to_device(ramp(9, 1));
    const CUdeviceptr device = address_of(buffer.device_data());
    auto host = ramp(9, 2);
    HeldStream held;
    EXPECT_CUDA(cuMemcpyHtoDAsync(device, host.data(), 36, held.stream));
    std::ranges::fill(host, 0);
    const auto reader = on_other_thread([&] {
      EXPECT_CUDA(cuMemcpyDtoHAsync(host.data(), device, 36, held.stream));
      EXPECT_EQ(host, ramp(9, 2));
    });
    await_blocked_calls(1);
    held.open();
  });
}

TEST(Mock, AFullLaunchQueueBlocksTheCaller) {
  in_own_process([] {
    HeldStream held;
    std::atomic<int> launched{0};
    const auto launcher = on_other_thread([&] {
      for (; launched < 1030; ++launched) {
        EXPECT_CUDA(cuLaunchHostFunc(
            held.stream, [](void*) {}, nullptr));
      }
    });
    await_blocked_calls(1);
    EXPECT_EQ(launched, 1023);
    held.open();
  });
}

TEST(Mock, AnUnsafeCallSpoilsAGlobalCaptureUnlessItsThreadIsRelaxed) {
  in_own_process([] {
    const OwnStream captured;
    for (const auto mode : {CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_GLOBAL}) {
      const bool safe = mode == CU_STREAM_CAPTURE_MODE_RELAXED;
      EXPECT_CUDA(cuStreamBeginCapture(captured.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
      on_other_thread([&] {
        CUstreamCaptureMode exchanged = mode;
        EXPECT_CUDA(cuThreadExchangeStreamCaptureMode(&exchanged));
        EXPECT_EQ(cu().cuStreamQuery(nullptr) == CUDA_SUCCESS, safe);
      });
      CUgraph graph = nullptr;
      EXPECT_EQ(cu().cuStreamEndCapture(captured.stream, &graph) == CUDA_SUCCESS, safe);
    }
  });
}

TEST(Mock, ABlockingCallHoldsUpEveryOtherUntilTheStreamsAreIdle) {
  in_own_process([] {
    ::setenv("MOCK_CUDA_TRAPS", " Blocking_Calls ,", 1);
    HeldStream held;
    const auto loader = on_other_thread([] {
      CUmodule module = nullptr;
      EXPECT_CUDA(cuModuleLoadData(&module, ""));
    });
    await_blocked_calls(1);
    const std::jthread bystander([] { current_context(); });
    await_blocked_calls(2);
    held.open();
  });
}

TEST(Mock, InOneQueueAStreamWaitsForAnother) {
  in_own_process([] {
    ::setenv("MOCK_CUDA_TRAPS", "one_queue", 1);
    const auto nothing = [](void*) {};
    const OwnStream elsewhere(1);
    const OwnStream behind;
    HeldStream held;
    EXPECT_CUDA(cuLaunchHostFunc(behind.stream, nothing, nullptr));
    for (int launch = 0; launch < 100; ++launch) {
      EXPECT_CUDA(cuLaunchHostFunc(elsewhere.stream, nothing, nullptr));
    }
    elsewhere.synchronize();
    EXPECT_FALSE(behind.idle());
    held.open();
    behind.synchronize();
  });
}

TEST(Mock, AnUnknownTrapKeepsTheDriverFromStarting) {
  in_own_process([] {
    ::setenv("MOCK_CUDA_TRAPS", "two_queues", 1);
    EXPECT_FALSE(cu().started);
  });
}

}  // namespace
}  // namespace ferrule::test
