// Streams, host functions and events.
#include <unistd.h>

#include "tests/cuda/mock/state.h"

namespace mock {
namespace {

Stream make_stream(bool blocking) {
  auto stream = std::make_shared<CUstream_st>();
  stream->context = current_context();
  stream->blocking = blocking;
  return stream;
}

/// For a call that waits for a stream's work, or asks about it.
CUresult check_observable(const Stream& stream) {
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) return spoil_capture(*stream);
  if (const CUresult error = refuse_if_implicit(stream)) return error;
  return refuse_if_unsafe();
}

CUresult check_observable(const Call& call, CUevent event) {
  if (const CUresult error = call.error()) return error;
  if (!state().events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  return event->captured ? CUDA_ERROR_CAPTURED_EVENT : refuse_if_unsafe();
}

}  // namespace

Stream find_stream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    CUctx_st& context = *current_context();
    Stream& stream =
        handle == CU_STREAM_PER_THREAD ? context.thread_streams[::gettid()] : context.legacy_stream;
    if (stream == nullptr) stream = make_stream(true);
    return stream;
  }
  const auto found = state().streams.find(handle);
  return found == state().streams.end() ? nullptr : found->second;
}

CUresult synchronize(Call& call, const Stream& stream) {
  if (const CUresult error = check_observable(stream)) return error;
  const std::vector<Mark> ends = ends_before(stream);
  call.wait([&] { return all_passed(ends); });
  return call.error();
}

}  // namespace mock

using namespace mock;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  if (flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  const Stream stream = make_stream(flags != CU_STREAM_NON_BLOCKING);
  *handle = stream.get();
  state().streams[*handle] = stream;
  ++controls().live_handles;
  count_creation(controls().streams_created);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
  const Call call;
  if (const CUresult error = call.refusal()) return error;
  const auto entry = state().streams.extract(handle);
  if (!entry) return CUDA_ERROR_INVALID_HANDLE;
  std::erase(state().capturing, entry.mapped());
  handle->queue->closed = true;
  handle->queue->pushed.notify_one();
  --controls().live_handles;
  return call.error();
}

CUresult cuStreamSynchronize(CUstream handle) {
  Call call;
  if (const CUresult error = call.refusal()) return error;
  return synchronize(call, find_stream(handle));
}

CUresult cuStreamQuery(CUstream handle) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  const Stream stream = find_stream(handle);
  if (const CUresult error = check_observable(stream)) return error;
  return all_passed(ends_before(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  Call call;
  if (const CUresult error = call.error()) return error;
  if (function == nullptr) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(call, find_stream(handle), {.work = [=] { function(argument); }});
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  Call call;
  if (const CUresult error = call.error()) return error;
  if (!state().events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  // The real driver would make the stream join the capture.
  if (event->captured) return CUDA_ERROR_NOT_SUPPORTED;
  return enqueue(call, find_stream(handle), {.after = {event->mark}});
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  auto event = std::make_unique<CUevent_st>();
  event->context = current_context();
  *handle = event.get();
  state().events[*handle] = std::move(event);
  ++controls().live_handles;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  const Call call;
  if (const CUresult error = call.refusal()) return error;
  if (state().events.erase(event) == 0) return CUDA_ERROR_INVALID_HANDLE;
  --controls().live_handles;
  return call.error();
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  Call call;
  if (const CUresult error = call.error()) return error;
  const Stream stream = find_stream(handle);
  if (stream == nullptr || !state().events.contains(event) || event->context != stream->context) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (const CUresult error = enqueue(call, stream, {})) return error;
  event->mark = {stream, stream->submitted};
  event->captured = stream->capture != CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Call call(Call::driver);
  ++controls().event_queries;
  if (const CUresult error = check_observable(call, event)) return error;
  return event->mark.passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  Call call(Call::driver);
  if (const CUresult error = check_observable(call, event)) return error;
  call.wait([mark = event->mark] { return mark.passed(); });
  return call.error();
}
