// A rank's GPU, and the few things that this library asks the driver itself.
#pragma once

#include "nccl/abi.h"

struct CUctx_st;

namespace ferrule::nccl {

class Device {
 public:
  /// This thread's. As in CUDA's runtime, a thread that has chosen none works on device 0.
  static Device current();
  static Device numbered(int ordinal);

  [[nodiscard]] int ordinal() const { return ordinal_; }

  /// Refuses anything but this device's memory and managed memory.
  void check_holds(const void* data, std::size_t bytes, const char* role) const;
  /// Refuses a stream whose work is being recorded into a graph.
  void check_not_captured(cudaStream_t stream) const;

  [[nodiscard]] void* allocate(std::size_t bytes) const;
  static void deallocate(void* memory);

 private:
  Device(int ordinal, CUctx_st* context) : ordinal_(ordinal), context_(context) {}

  int ordinal_;
  CUctx_st* context_;
};

}  // namespace ferrule::nccl
