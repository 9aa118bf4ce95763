// A machine without libcuda.so.1, which the program that links the mock cannot be.
#include "tests/cuda/device.h"

namespace ferrule::test {
namespace {

TEST(NoDriver, TheErrorSaysSoAndHostBuffersWork) {
  // Loading it does not start it, so this process may still fork.
  if (::dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "this machine has a driver";
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    EXPECT_TRUE(fails(DeviceBuffer<float>::allocate(1), ErrorCode::system,
                      {"without its driver", "libcuda.so.1"}));
    expect_working(comm);
  });
}

}  // namespace
}  // namespace ferrule::test
