// The work of streams that touches memory: copies, and waits for a word and writes of one.
#include <algorithm>
#include <cstring>
#include <optional>
#include <thread>

#include "tests/cuda/mock/state.h"

namespace mock {
namespace {

/// One end of a copy. It has no region if it is pageable memory.
struct Place {
  std::byte* bytes;
  std::shared_ptr<Region> region;
};

/// Nothing, unless the range lies within one region.
std::optional<Place> on_device(CUdeviceptr address, std::size_t size) {
  auto region = overlapping(state().by_device_address, address, 1);
  if (region == nullptr) return {};
  const std::size_t offset = address - region->device_address;
  if (size > region->size - offset) return {};
  return Place{region->bytes + offset, region};
}

/// Nothing, unless the range lies within one region or outside of all.
std::optional<Place> on_host(const void* start, std::size_t size) {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(start));
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  auto region = overlapping(state().by_host_address, address, size);
  const bool valid =
      region != nullptr
          ? bytes >= region->bytes && bytes + size <= region->bytes + region->size
          : start != nullptr && !overlapping(state().by_device_address, address, size);
  if (!valid) return {};
  return Place{bytes, region};
}

/// The pauses grow, so that a long wait costs no CPU time. A fault of the device ends it.
void sleep_until(const std::function<bool()>& condition) {
  using std::chrono::microseconds;
  for (microseconds pause(10); !condition() && !state().broken;) {
    std::this_thread::sleep_for(pause);
    pause = std::min(pause + pause / 4, microseconds(1000));
  }
}

/// A `staged` copy is an asynchronous one between the host and a device, which the controls act on.
enum class CopyKind { blocking, staged, on_device };

CUresult copy(Call& call, const std::optional<Place>& target, const std::optional<Place>& source,
              std::size_t size, CUstream handle, CopyKind kind) {
  if (size == 0) return CUDA_SUCCESS;
  if (!target || !source) return CUDA_ERROR_INVALID_VALUE;
  const bool staged = kind == CopyKind::staged;
  const bool fails = staged && controls().copies_until_failure-- == 0;
  if (fails && controls().failure_is_fatal == 0) return CUDA_ERROR_INVALID_VALUE;
  if (staged) ++controls().copies_started;
  if (staged && (!target->region || !source->region)) ++controls().pageable_copies;

  // The driver has read pageable memory when the call returns, and has written it too.
  std::vector<std::byte> snapshot;
  if (!source->region) snapshot.assign(source->bytes, source->bytes + size);
  const bool waits = !target->region || (kind == CopyKind::blocking && source->region);

  auto work = [=, to = target->bytes, from = source->bytes, snapshot = std::move(snapshot)] {
    if (staged) sleep_until([] { return controls().hold_copies == 0; });
    if (fails) state().broken = true;
    if (!state().broken) std::memmove(to, snapshot.empty() ? from : snapshot.data(), size);
  };
  const Stream stream = find_stream(handle);
  Task task{.work = std::move(work), .uses = {target->region, source->region}};
  if (const CUresult error = enqueue(call, stream, std::move(task))) return error;
  if (!waits) return CUDA_SUCCESS;
  if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) return spoil_capture(*stream);
  call.wait([end = Mark{stream, stream->submitted}] { return end.passed(); });
  return call.error();
}

CUresult use_word(CUstream handle, CUdeviceptr address,
                  const std::function<void(std::atomic<std::uint32_t>&)>& action) {
  Call call;
  if (const CUresult error = call.error()) return error;
  const auto place = on_device(address, sizeof(std::uint32_t));
  if (!place || address % sizeof(std::uint32_t) != 0 ||
      place->region->kind == Region::Kind::managed) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  auto* word = reinterpret_cast<std::atomic<std::uint32_t>*>(place->bytes);
  return enqueue(call, find_stream(handle),
                 {.work = [=] { action(*word); }, .uses = {place->region}});
}

}  // namespace
}  // namespace mock

using namespace mock;

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, std::size_t size) {
  Call call;
  if (const CUresult error = call.error()) return error;
  return copy(call, on_device(target, size), on_host(source, size), size, nullptr,
              CopyKind::blocking);
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, std::size_t size) {
  Call call;
  if (const CUresult error = call.error()) return error;
  return copy(call, on_host(target, size), on_device(source, size), size, nullptr,
              CopyKind::blocking);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, std::size_t size,
                           CUstream stream) {
  Call call;
  if (const CUresult error = call.error()) return error;
  return copy(call, on_device(target, size), on_host(source, size), size, stream, CopyKind::staged);
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, std::size_t size, CUstream stream) {
  Call call;
  if (const CUresult error = call.error()) return error;
  return copy(call, on_host(target, size), on_device(source, size), size, stream, CopyKind::staged);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, std::size_t size,
                           CUstream stream) {
  Call call;
  if (const CUresult error = call.error()) return error;
  return copy(call, on_device(target, size), on_device(source, size), size, stream,
              CopyKind::on_device);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_GEQ && flags != CU_STREAM_WAIT_VALUE_EQ) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return use_word(stream, address, [=](const std::atomic<std::uint32_t>& word) {
    sleep_until([&] {
      const auto ahead = static_cast<std::int32_t>(word.load(std::memory_order_acquire) - value);
      return flags == CU_STREAM_WAIT_VALUE_EQ ? ahead == 0 : ahead >= 0;
    });
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  if (flags != CU_STREAM_WRITE_VALUE_DEFAULT) return CUDA_ERROR_NOT_SUPPORTED;
  return use_word(stream, address, [=](std::atomic<std::uint32_t>& word) {
    word.store(value, std::memory_order_release);
  });
}
