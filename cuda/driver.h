// The CUDA driver, loaded at run time, so that one build serves every driver and machines with
// none.
//
// Its few functions are declared here, so that building needs no CUDA header. A test checks these
// declarations against cuda.h.
#pragma once

#include <ferrule/result.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

struct CUctx_st;
struct CUevent_st;
struct CUstream_st;

namespace ferrule::cuda {

using Status = int;                        // CUresult
using DeviceAddress = unsigned long long;  // CUdeviceptr
using HostFunction = void (*)(void*);      // CUhostFn

// Each entry has the member of `Driver`, the symbol, and its parameters. All return a `Status`.
#define FERRULE_CUDA_FUNCTIONS(X)                                                                \
  X(init, cuInit, unsigned)                                                                      \
  X(describe_error, cuGetErrorString, Status, const char**)                                      \
  X(count_devices, cuDeviceGetCount, int*)                                                       \
  X(get_device, cuDeviceGet, int*, int)                                                          \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, CUctx_st**, int)                           \
  X(get_current_context, cuCtxGetCurrent, CUctx_st**)                                            \
  X(get_current_device, cuCtxGetDevice, int*)                                                    \
  X(push_context, cuCtxPushCurrent_v2, CUctx_st*)                                                \
  X(pop_context, cuCtxPopCurrent_v2, CUctx_st**)                                                 \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                              \
  X(get_pointer_attributes, cuPointerGetAttributes, unsigned, int*, void**, DeviceAddress)       \
  X(allocate, cuMemAlloc_v2, DeviceAddress*, std::size_t)                                        \
  X(deallocate, cuMemFree_v2, DeviceAddress)                                                     \
  X(pin, cuMemHostRegister_v2, void*, std::size_t, unsigned)                                     \
  X(unpin, cuMemHostUnregister, void*)                                                           \
  X(get_device_address, cuMemHostGetDevicePointer_v2, DeviceAddress*, void*, unsigned)           \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, void*, DeviceAddress, std::size_t, CUstream_st*)         \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, DeviceAddress, const void*, std::size_t, CUstream_st*) \
  X(run_on_host, cuLaunchHostFunc, CUstream_st*, HostFunction, void*)                            \
  X(create_stream, cuStreamCreate, CUstream_st**, unsigned)                                      \
  X(destroy_stream, cuStreamDestroy_v2, CUstream_st*)                                            \
  X(synchronize_stream, cuStreamSynchronize, CUstream_st*)                                       \
  X(get_capture_status, cuStreamIsCapturing, CUstream_st*, int*)                                 \
  X(wait_for_word, cuStreamWaitValue32_v2, CUstream_st*, DeviceAddress, unsigned, unsigned)      \
  X(write_word, cuStreamWriteValue32_v2, CUstream_st*, DeviceAddress, unsigned, unsigned)        \
  X(create_event, cuEventCreate, CUevent_st**, unsigned)                                         \
  X(destroy_event, cuEventDestroy_v2, CUevent_st*)                                               \
  X(record_event, cuEventRecord, CUevent_st*, CUstream_st*)                                      \
  X(query_event, cuEventQuery, CUevent_st*)

// Each entry has the name here, the name in cuda.h, and the value.
#define FERRULE_CUDA_CONSTANTS(X)                               \
  X(not_ready, CUDA_ERROR_NOT_READY, 600)                       \
  X(implicit_capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)  \
  X(context_attribute, CU_POINTER_ATTRIBUTE_CONTEXT, 1)         \
  X(memory_type_attribute, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
  X(managed_attribute, CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)      \
  X(ordinal_attribute, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)  \
  X(device_memory_type, CU_MEMORYTYPE_DEVICE, 2)                \
  X(pin_for_all_contexts, CU_MEMHOSTREGISTER_PORTABLE, 1)       \
  X(pin_and_map, CU_MEMHOSTREGISTER_DEVICEMAP, 2)               \
  X(non_blocking_stream, CU_STREAM_NON_BLOCKING, 1)             \
  X(not_capturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)            \
  X(relaxed_capture_mode, CU_STREAM_CAPTURE_MODE_RELAXED, 2)    \
  X(wait_until_at_least, CU_STREAM_WAIT_VALUE_GEQ, 0)           \
  X(write_behind_barrier, CU_STREAM_WRITE_VALUE_DEFAULT, 0)     \
  X(event_without_timing, CU_EVENT_DISABLE_TIMING, 2)

#define FERRULE_CUDA_CONSTANT(name, symbol, value) inline constexpr int name = value;
FERRULE_CUDA_CONSTANTS(FERRULE_CUDA_CONSTANT)
#undef FERRULE_CUDA_CONSTANT

/// CU_STREAM_PER_THREAD, which stands for another stream on each thread.
inline constexpr std::uintptr_t per_thread_stream = 2;

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name.
#define FERRULE_CUDA_MEMBER(name, symbol, ...) Status (*name)(__VA_ARGS__) = nullptr;
  FERRULE_CUDA_FUNCTIONS(FERRULE_CUDA_MEMBER)
#undef FERRULE_CUDA_MEMBER
};

/// Loads and initialises libcuda.so.1 when it is first called, which creates no context.
const Result<Driver>& driver();

/// Fails with "CUDA cannot `action`" and the driver's words, unless the status is a success.
Result<void> check(Status status, std::string_view action);

}  // namespace ferrule::cuda
