#include "nccl/device.h"

#include "cuda/driver.h"
#include "cuda/runtime.h"
#include "nccl/failure.h"

namespace ferrule::nccl {
namespace {

/// Throws the driver's error as NCCL's, and an error about the request as `refusal`.
template <class T>
void check_cuda(const Result<T>& outcome, ncclResult_t refusal = ncclInvalidArgument) {
  if (outcome) return;
  const Error& error = outcome.error();
  throw Failure(error.code == ErrorCode::invalid_argument ? refusal : ncclUnhandledCudaError, "{}",
                error.message);
}

template <class T>
T checked(const Result<T>& outcome) {
  check_cuda(outcome);
  return *outcome;
}

const cuda::Driver& driver() {
  check_cuda(cuda::driver());
  return *cuda::driver();
}

}  // namespace

Device Device::current() {
  CUctx_st* context = nullptr;
  check_cuda(cuda::check(driver().get_current_context(&context), "tell the current context"));
  if (context == nullptr) return numbered(0);
  int ordinal = 0;
  check_cuda(cuda::check(driver().get_current_device(&ordinal), "tell the current device"));
  return {ordinal, context};
}

Device Device::numbered(int ordinal) {
  int count = 0;
  check_cuda(cuda::check(driver().count_devices(&count), "count the devices"));
  require(ordinal >= 0 && ordinal < count, "there is no device {}, only {} in all", ordinal, count);
  return {ordinal, checked(cuda::primary_context(ordinal))};
}

void Device::check_holds(const void* data, std::size_t bytes, const char* role) const {
  const std::byte* first = &required(static_cast<const std::byte*>(data), role);
  for (const std::byte* address : {first, first + bytes - 1}) {
    const auto holder = checked(cuda::device_of(address));
    if (!holder) {
      throw Failure(ncclInvalidArgument, "the {} is not all device or managed memory", role);
    }
    require(holder->is_managed || holder->ordinal == ordinal_,
            "the {} is on device {}, and the communicator on device {}", role, holder->ordinal,
            ordinal_);
  }
}

void Device::check_not_captured(cudaStream_t stream) const {
  check_cuda(cuda::check_not_captured({context_, stream}), ncclInvalidUsage);
}

void* Device::allocate(std::size_t bytes) const { return checked(cuda::allocate(ordinal_, bytes)); }

void Device::deallocate(void* memory) { check_cuda(cuda::deallocate(memory)); }

}  // namespace ferrule::nccl
