// The driver's functions as an application has them, with the types of cuda.h. They are looked up
// at run time, so that a test starts on a machine without a driver.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdint>

namespace ferrule::test {

// clang-format off
#define FERRULE_TEST_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDeviceGetCount) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxGetState) \
  X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize) \
  X(cuMemAlloc) X(cuMemAllocManaged) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) \
  X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemHostGetDevicePointer) \
  X(cuPointerGetAttributes) X(cuMemcpyHtoD) X(cuMemcpyDtoH) X(cuMemcpyHtoDAsync) \
  X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) X(cuLaunchHostFunc) X(cuModuleLoadData) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamQuery) \
  X(cuStreamWaitEvent) X(cuStreamWaitValue32) X(cuStreamWriteValue32) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphDestroy) \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize)
// clang-format on

// cuda.h makes many names macros for a symbol with a version, which the second step spells out.
#define FERRULE_TEST_SPELL(symbol) #symbol
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a name.
#define FERRULE_TEST_FIND(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(FERRULE_TEST_SPELL(name)));
// NOLINTEND(bugprone-macro-parentheses)

struct DriverApi {
  void* find(const char* symbol) const {
    return library != nullptr ? ::dlsym(library, symbol) : nullptr;
  }

  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  FERRULE_TEST_DRIVER_FUNCTIONS(FERRULE_TEST_FIND)
  bool started = library != nullptr && cuInit(0) == CUDA_SUCCESS;
};

/// As in `cu().cuStreamQuery(stream)`. The first use starts the driver, and creates no context.
inline const DriverApi& cu() {
  static const DriverApi api;
  return api;
}

#define EXPECT_CUDA(call) EXPECT_EQ(::ferrule::test::cu().call, CUDA_SUCCESS)

inline CUdeviceptr address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

inline CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_CUDA(cuCtxGetCurrent(&context));
  return context;
}

/// Makes the primary context of a device current while it exists.
class OnDevice {
 public:
  explicit OnDevice(int device = 0) {
    EXPECT_CUDA(cuDevicePrimaryCtxRetain(&context, device));
    EXPECT_CUDA(cuCtxPushCurrent(context));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    CUcontext popped = nullptr;
    EXPECT_CUDA(cuCtxPopCurrent(&popped));
    EXPECT_EQ(popped, context);
  }

  CUcontext context = nullptr;
};

}  // namespace ferrule::test
