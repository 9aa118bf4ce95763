// What the CUDA tests share. They call the runtime as an application would, so the same code runs
// on the double and on a GPU. Only the children of a test start it, since it cannot be forked.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "tests/support/middlebox.h"

namespace ferrule::test {

template <class T>
DeviceBuffer<T> to_device(const std::vector<T>& values, int device = 0) {
  auto buffer = DeviceBuffer<T>::allocate(values.size(), device).value();
  EXPECT_EQ(cudaMemcpy(buffer.device_data(), values.data(), values.size() * sizeof(T),
                       cudaMemcpyHostToDevice),
            cudaSuccess);
  // From pageable memory, the copy may still be on its way.
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
  return buffer;
}

template <class T>
std::vector<T> to_host(const DeviceBuffer<T>& buffer) {
  std::vector<T> values(buffer.size());
  EXPECT_EQ(cudaMemcpy(values.data(), buffer.device_data(), values.size() * sizeof(T),
                       cudaMemcpyDeviceToHost),
            cudaSuccess);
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
