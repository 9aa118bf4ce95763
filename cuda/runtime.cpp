#include "cuda/runtime.h"

#include <cuda_runtime_api.h>

#include "engine/base/diagnostics.h"

namespace ferrule::cuda {
namespace {

/// Also clears the thread's last error, which the application would take for one of its own.
Error failure(std::string_view action, cudaError_t status) {
  cudaGetLastError();
  return make_error(ErrorCode::system, "CUDA cannot {}: {}", action, cudaGetErrorString(status));
}

Result<void> select(int device) {
  const cudaError_t status = cudaSetDevice(device);
  if (status != cudaSuccess) return failure(fmt::format("use device {}", device), status);
  return {};
}

template <class Action>
auto with_device(int device, const Action& action) -> decltype(action()) {
  int current = 0;
  if (const auto status = cudaGetDevice(&current)) return failure("find a device", status);
  if (current == device) return action();
  if (const auto selected = select(device); !selected) return selected.error();
  auto result = action();
  if (const auto restored = select(current); !restored) return restored.error();
  return result;
}

Result<Event> record(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  if (const auto status = cudaEventCreateWithFlags(&created, cudaEventDisableTiming)) {
    return failure("create an event", status);
  }
  Event event(created);
  if (const auto status = cudaEventRecord(created, stream)) {
    return failure("use the stream with the device of the memory", status);
  }
  return event;
}

}  // namespace

void Destroy::operator()(CUevent_st* event) const { cudaEventDestroy(event); }
void Destroy::operator()(CUstream_st* stream) const { cudaStreamDestroy(stream); }
void Destroy::operator()(std::byte* pinned) const { cudaHostUnregister(pinned); }

Result<std::optional<int>> device_of(const std::byte* address) {
  cudaPointerAttributes attributes{};
  if (const auto status = cudaPointerGetAttributes(&attributes, address)) {
    return failure("look up device memory", status);
  }
  if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged) {
    return std::optional<int>();
  }
  return std::optional(attributes.device);
}

Result<void*> allocate(int device, std::size_t bytes) {
  return with_device(device, [&]() -> Result<void*> {
    void* data = nullptr;
    if (const auto status = cudaMalloc(&data, bytes)) {
      return failure(fmt::format("allocate {} bytes on device {}", bytes, device), status);
    }
    return data;
  });
}

void deallocate(void* data) { cudaFree(data); }

Result<Event> mark(int device, CudaStream stream) {
  return with_device(device, [&]() -> Result<Event> {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    if (const auto status = cudaStreamIsCapturing(stream, &capture)) {
      return failure("use the stream", status);
    }
    if (capture != cudaStreamCaptureStatusNone) {
      return invalid("the stream is being captured, and a call cannot be part of a CUDA graph");
    }
    return record(stream);
  });
}

Result<bool> has_passed(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaSuccess && status != cudaErrorNotReady) {
    return failure("finish the work on a stream", status);
  }
  return status == cudaSuccess;
}

Result<void> enter(int device) {
  auto selected = select(device);
  // In the default mode, our queries would spoil a graph that the application is capturing.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  return selected;
}

Result<Stream> make_stream() {
  cudaStream_t stream = nullptr;
  if (const auto status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) {
    return failure("create a stream", status);
  }
  return Stream(stream);
}

Result<Pin> pin(std::span<std::byte> memory) {
  if (const auto status =
          cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable)) {
    return failure("pin host memory", status);
  }
  return Pin(memory.data());
}

Result<Event> start(const Copy& copy, const Stream& stream) {
  const bool to_host = copy.direction == Direction::to_host;
  const cudaMemcpyKind kind = to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
  if (const auto status =
          cudaMemcpyAsync(copy.target, copy.source, copy.bytes, kind, stream.get())) {
    return failure(to_host ? "copy from the device" : "copy to the device", status);
  }
  auto event = record(stream.get());
  if (!event) cudaStreamSynchronize(stream.get());
  return event;
}

}  // namespace ferrule::cuda
