// Devices, their primary contexts, and each thread's stack of contexts.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "tests/cuda/mock/state.h"

struct CUmod_st {};

namespace mock {
namespace {

// These have no destructor, so a static object may still use the driver when the process ends.
thread_local std::array<CUcontext, 32> context_stack;
thread_local std::size_t context_depth = 0;

CUresult check_device(const Call& call, int device) {
  if (const CUresult error = call.refusal()) return error;
  return device >= 0 && device < state().devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult push_context(CUcontext context) {
  const auto is_it = [&](const CUctx_st& own) { return &own == context; };
  if (std::ranges::none_of(state().contexts, is_it)) return CUDA_ERROR_INVALID_CONTEXT;
  if (context_depth == context_stack.size()) return CUDA_ERROR_OUT_OF_MEMORY;
  context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

}  // namespace

CUcontext current_context() {
  return context_depth == 0 ? nullptr : context_stack[context_depth - 1];
}

void count_creation(CudaMockWord& counter) {
  ++counter;
  if (::gettid() != ::getpid()) ++controls().made_off_main_thread;
}

}  // namespace mock

using namespace mock;

CUresult cuDeviceGetCount(int* count) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  *count = state().devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  const Call call(Call::driver);
  if (const CUresult error = check_device(call, ordinal)) return error;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  const Call call(Call::driver);
  if (const CUresult error = check_device(call, device)) return error;
  if (length <= 0) return CUDA_ERROR_INVALID_VALUE;
  std::snprintf(name, length, "Mock device %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const Call call(Call::driver);
  if (const CUresult error = check_device(call, device)) return error;
  *context = &state().contexts[device];
  if ((*context)->references++ == 0) ++controls().contexts_created[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const Call call(Call::driver);
  if (const CUresult error = check_device(call, device)) return error;
  if (state().contexts[device].references == 0) return CUDA_ERROR_INVALID_CONTEXT;
  --state().contexts[device].references;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  const Call call(Call::driver);
  if (const CUresult error = check_device(call, device)) return error;
  *flags = 0;
  *active = state().contexts[device].references > 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  const Call call;
  if (const CUresult error = call.refusal()) return error;
  *device = current_context()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  if (context_depth > 0) --context_depth;
  return context == nullptr ? CUDA_SUCCESS : push_context(context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  return push_context(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (context != nullptr) *context = current_context();
  --context_depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  Call call;
  if (const CUresult error = call.error()) return error;
  for (const Stream& stream : state().capturing) {
    if (stream->context == current_context()) return spoil_capture(*stream);
  }
  std::vector<Mark> ends;
  for (const Stream& stream : state().busy) {
    if (stream->context == current_context()) ends.push_back({stream, stream->submitted});
  }
  call.wait([&] { return all_passed(ends); });
  return call.error();
}

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  Call call;
  if (const CUresult error = call.error()) return error;
  call.block_others_until_idle();
  static CUmod_st only_module;
  *module = &only_module;
  return CUDA_SUCCESS;
}
