// What the CUDA tests share. They call the driver as an application would, so the same code runs on
// the mock and on a GPU. Only the children of a test start it, since it cannot be forked.
#pragma once

#include <sys/wait.h>

#include <thread>
#include <vector>

#include "tests/cuda/driver_api.h"
#include "tests/support/middlebox.h"

namespace ferrule::test {

/// Skips the test on a machine without a device.
class Device : public testing::Test {
 protected:
  void SetUp() override {
    const pid_t child = ::fork();
    if (child == 0) {
      ::_exit(cu().started && cu().cuDeviceGetCount(&devices) == CUDA_SUCCESS ? devices : 0);
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    devices = WEXITSTATUS(status);
    if (devices == 0) GTEST_SKIP() << "there is no CUDA device";
  }

  int devices = 0;
};

/// A stream that does not wait for the legacy one. Its device is current while it exists.
class OwnStream {
 public:
  explicit OwnStream(int device = 0) : on_device_(device) {
    EXPECT_CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream() {
    cu().cuStreamSynchronize(stream);
    cu().cuStreamDestroy(stream);
  }

  [[nodiscard]] bool idle() const { return cu().cuStreamQuery(stream) == CUDA_SUCCESS; }
  void synchronize() const { EXPECT_CUDA(cuStreamSynchronize(stream)); }

  CUstream stream = nullptr;

 private:
  OnDevice on_device_;
};

/// A stream that does nothing until it is opened, as behind a long kernel.
class HeldStream : public OwnStream {
 public:
  explicit HeldStream(int device = 0) : OwnStream(device) {
    const auto hold = [](void* flag) { static_cast<std::atomic<bool>*>(flag)->wait(false); };
    EXPECT_CUDA(cuLaunchHostFunc(stream, hold, &open_));
  }
  ~HeldStream() {
    open();
    cu().cuStreamSynchronize(stream);
  }

  void open() {
    open_ = true;
    open_.notify_all();
  }

 private:
  std::atomic<bool> open_{false};
};

/// Like `to_host`, it uses the legacy stream, and leaves the thread's current context as it was.
template <class T>
DeviceBuffer<T> to_device(const std::vector<T>& values, int device = 0) {
  auto buffer = DeviceBuffer<T>::allocate(values.size(), device).value();
  if (values.empty()) return buffer;
  const OnDevice on_device(device);
  EXPECT_CUDA(
      cuMemcpyHtoD(address_of(buffer.device_data()), values.data(), values.size() * sizeof(T)));
  // From pageable memory, the copy may still be on its way.
  EXPECT_CUDA(cuStreamSynchronize(nullptr));
  return buffer;
}

inline int device_holding(const void* data) {
  int device = -1;
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
  void* value = &device;
  EXPECT_CUDA(cuPointerGetAttributes(1, &attribute, &value, address_of(data)));
  return device;
}

template <class T>
std::vector<T> to_host(const DeviceBuffer<T>& buffer) {
  std::vector<T> values(buffer.size());
  if (values.empty()) return values;
  const OnDevice on_device(device_holding(buffer.device_data()));
  EXPECT_CUDA(
      cuMemcpyDtoH(values.data(), address_of(buffer.device_data()), values.size() * sizeof(T)));
  return values;
}

/// `factor` times 0, 1, 2 and so on.
inline std::vector<std::uint32_t> ramp(std::size_t count, std::uint32_t factor) {
  std::vector<std::uint32_t> values(count);
  for (std::uint32_t next = 0; std::uint32_t & value : values)
    value = std::exchange(next, next + factor);
  return values;
}

/// All-reduces on the device, and expects the sum.
inline void expect_device_sum(Communicator& comm, std::size_t count, int device = 0) {
  auto buffer = to_device(ramp(count, comm.rank() + 1), device);
  EXPECT_TRUE(succeeds(comm.all_reduce(borrow_mut(buffer), Op::sum).wait()));
  EXPECT_TRUE(to_host(buffer) == ramp(count, comm.size() * (comm.size() + 1) / 2));
}

/// For ranks 0 and 1 of three, while rank 2 fails in an all-reduce of that size with `retry`.
inline void expect_to_outlive_rank_2(Communicator& comm, std::size_t count) {
  auto values = ramp(count, comm.rank() + 1);
  const Report report = comm.all_reduce(borrow_mut(values), Op::sum, retry).wait().value();
  // It may have sent all its slices before it failed.
  EXPECT_TRUE(values == ramp(count, report.peers() == 3 ? 6 : 3));
  EXPECT_EQ(comm.barrier(retry).wait().value().peers(), 2U);
}

}  // namespace ferrule::test
