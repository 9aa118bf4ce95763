// What the tests of stream-ordered calls share.
#pragma once

#include <deque>

#include "tests/cuda/device.h"

namespace ferrule::test {

/// They also run under the mock's traps, so none frees memory while a stream waits for it.
using Ordered = Device;

inline CallOptions ordered_on(const OwnStream& own, CallOptions options = {}) {
  options.stream = own.stream;
  options.stream_ordered = true;
  return options;
}

/// Stands for a kernel that reads `source`.
template <class T>
void enqueue_copy(DeviceBuffer<T>& target, const DeviceBuffer<T>& source, const OwnStream& own) {
  EXPECT_CUDA(cuMemcpyDtoDAsync(address_of(target.device_data()), address_of(source.device_data()),
                                source.size() * sizeof(T), own.stream));
}

inline void expect_success(std::deque<Pending>& calls) {
  for (Pending& call : calls) EXPECT_TRUE(succeeds(std::move(call).wait()));
  calls.clear();
}

}  // namespace ferrule::test
