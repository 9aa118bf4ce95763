#include "tests/cuda/runtime_double.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <random>
#include <thread>

#include "engine/base/diagnostics.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

struct CUstream_st {
  explicit CUstream_st(int own_device) : device(own_device), thread([this] { run(); }) {}
  ~CUstream_st() {
    push({});
    thread.join();
  }

  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex);
    tasks.push_back(std::move(task));
    pushed.notify_one();
  }

  void run() {
    static std::atomic<unsigned> streams{0};
    for (std::minstd_rand random(++streams);;) {
      std::unique_lock lock(mutex);
      pushed.wait(lock, [&] { return !tasks.empty(); });
      const auto task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      if (!task) return;
      if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
      task();
    }
  }

  const int device;
  bool capturing = false;
  std::mutex mutex;
  std::condition_variable pushed;
  std::deque<std::function<void()>> tasks;
  std::thread thread;
};

struct CUevent_st {
  int device;
  std::shared_ptr<std::atomic<bool>> passed = std::make_shared<std::atomic<bool>>(true);
};

namespace {

using ferrule::test::runtime_double;

constexpr int device_count = 2;

/// An allocation or a pin. Copies in flight hold a reference.
struct Region {
  std::byte* start;
  std::size_t size;
  int device;
  std::vector<std::byte> contents{};  ///< Empty for a pin.
};

struct Runtime {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Region>> regions;
  std::unique_ptr<CUstream_st> default_streams[device_count];
  std::atomic<bool> broken{false};
};

Runtime& runtime() {
  static auto* const instance = new Runtime();
  return *instance;
}

thread_local int current_device = 0;
/// A call on any other thread would create a context on device 0.
thread_local bool device_is_chosen = false;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t refuse(cudaError_t error) { return last_error = error; }

cudaError_t health() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return refuse(cudaErrorNoDevice);
  return runtime().broken ? refuse(cudaErrorLaunchFailure) : cudaSuccess;
}

CUstream_st& resolve(cudaStream_t stream) {
  if (stream != nullptr) return *stream;
  const std::lock_guard lock(runtime().mutex);
  auto& own = runtime().default_streams[current_device];
  if (!own) own = std::make_unique<CUstream_st>(current_device);
  return *own;
}

/// Null if the first byte is in none. A range that leaves its region is a fault of the caller's.
std::shared_ptr<Region> region_of(const void* data, std::size_t size = 1) {
  const std::lock_guard lock(runtime().mutex);
  const auto behind = runtime().regions.upper_bound(data);
  if (behind == runtime().regions.begin()) return nullptr;
  const std::shared_ptr<Region>& region = std::prev(behind)->second;
  const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(data) - region->start);
  if (offset >= region->size) return nullptr;
  FERRULE_ASSERT(size <= region->size - offset);
  return region;
}

cudaError_t add(Region region) {
  FERRULE_ASSERT(region_of(region.start) == nullptr);
  const std::lock_guard lock(runtime().mutex);
  const std::byte* start = region.start;
  runtime().regions[start] = std::make_shared<Region>(std::move(region));
  ++runtime_double().live_handles;
  return cudaSuccess;
}

std::size_t remove_region(const void* start) {
  const std::lock_guard lock(runtime().mutex);
  const auto region = runtime().regions.extract(start);
  FERRULE_ASSERT(region && region.mapped().use_count() == 1);
  --runtime_double().live_handles;
  return region.mapped()->size;
}

/// Does the copy when called, and keeps its regions in use until then.
std::function<void()> plan_copy(void* target, const void* source, std::size_t size,
                                cudaMemcpyKind kind) {
  const bool to_host = kind == cudaMemcpyDeviceToHost;
  const auto* address = static_cast<const std::byte*>(to_host ? source : target);
  auto device = region_of(address, size);
  auto pin = region_of(to_host ? target : source, size);
  FERRULE_ASSERT(device && !device->contents.empty() && (!pin || pin->contents.empty()));
  std::byte* contents = device->contents.data() + (address - device->start);
  return [=, device = std::move(device), pin = std::move(pin)]() mutable {
    std::memcpy(to_host ? target : contents, to_host ? contents : source, size);
    device = pin = nullptr;
  };
}

}  // namespace

ferrule::test::DoubleControls& ferrule::test::runtime_double() {
  static DoubleControls controls;
  return controls;
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorLaunchFailure ? "unspecified launch failure" : "invalid argument";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return health(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count;
  return health();
}

cudaError_t cudaGetDevice(int* device) {
  device_is_chosen = true;
  *device = current_device;
  return health();
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count) return refuse(cudaErrorInvalidDevice);
  device_is_chosen = true;
  current_device = device;
  return health();
}

cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  if (const auto error = health()) return error;
  *devPtr = nullptr;
  if (size == 0) return cudaSuccess;
  if (size > std::size_t{1} << 36) return refuse(cudaErrorMemoryAllocation);
  *devPtr = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return add(
      {static_cast<std::byte*>(*devPtr), size, current_device, std::vector<std::byte>(size)});
}

cudaError_t cudaFree(void* devPtr) {
  ::munmap(devPtr, remove_region(devPtr));
  return health();
}

cudaError_t cudaHostRegister(void* ptr, std::size_t size, unsigned) {
  if (runtime_double().refuse_pinning) return refuse(cudaErrorMemoryAllocation);
  return add({static_cast<std::byte*>(ptr), size, current_device});
}

cudaError_t cudaHostUnregister(void* ptr) {
  remove_region(ptr);
  return health();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {};
  if (const auto region = region_of(ptr)) {
    attributes->type = region->contents.empty() ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = region->device;
  }
  return health();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  FERRULE_ASSERT(flags == cudaStreamNonBlocking);
  *pStream = new CUstream_st(current_device);
  ++runtime_double().live_handles;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  --runtime_double().live_handles;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  const auto future = reached->get_future();
  resolve(stream).push([reached] { reached->set_value(); });
  future.wait();
  return health();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  *pCaptureStatus =
      resolve(stream).capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return health();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  resolve(stream).push([=] { fn(userData); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st{current_device};
  ++runtime_double().live_handles;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  FERRULE_ASSERT(device_is_chosen);
  delete event;
  --runtime_double().live_handles;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (resolve(stream).device != event->device) return refuse(cudaErrorInvalidResourceHandle);
  *event->passed = false;
  resolve(stream).push([passed = event->passed] { *passed = true; });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ++runtime_double().event_queries;
  return *event->passed ? health() : cudaErrorNotReady;
}

cudaError_t cudaMemcpy(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind) {
  if (count > 0) resolve(nullptr).push(plan_copy(dst, src, count, kind));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (const auto error = health()) return error;
  auto& controls = runtime_double();
  const bool fails = controls.copies_until_failure-- == 0;
  if (fails && !controls.failure_is_fatal) return refuse(cudaErrorInvalidValue);
  ++controls.copies_started;
  if (!region_of(kind == cudaMemcpyDeviceToHost ? dst : src)) ++controls.pageable_copies;
  resolve(stream).push([&controls, fails, copy = plan_copy(dst, src, count, kind)] {
    while (controls.hold_copies) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (fails) runtime().broken = true;
    if (!runtime().broken) copy();
  });
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
