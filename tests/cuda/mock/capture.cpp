// The capture of graphs, as far as its rules concern a library that must keep out of one.
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tests/cuda/mock/state.h"

struct CUgraph_st {};

namespace mock {
namespace {

thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/// The captured stream that this one would wait for, if it is the legacy stream.
CUstream_st* implied_capture(const Stream& stream) {
  if (stream != stream->context->legacy_stream) return nullptr;
  for (const Stream& other : state().capturing) {
    if (other->context == stream->context && other->blocking) return other.get();
  }
  return nullptr;
}

}  // namespace

CUresult spoil_capture(CUstream_st& stream) {
  stream.capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult refuse_if_unsafe() {
  CUresult outcome = CUDA_SUCCESS;
  if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return outcome;
  for (const Stream& stream : state().capturing) {
    const bool forbids = stream->capturing_thread == ::gettid()
                             ? stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : stream->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (forbids) outcome = spoil_capture(*stream);
  }
  return outcome;
}

CUresult refuse_if_implicit(const Stream& stream) {
  CUstream_st* captured = implied_capture(stream);
  if (captured == nullptr) return CUDA_SUCCESS;
  spoil_capture(*captured);
  return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

}  // namespace mock

using namespace mock;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  std::swap(*mode, thread_capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  const Stream stream = find_stream(handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (stream == stream->context->legacy_stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) return CUDA_ERROR_ILLEGAL_STATE;
  stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream->capture_mode = mode;
  stream->capturing_thread = ::gettid();
  state().capturing.push_back(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  const Stream stream = find_stream(handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture == CU_STREAM_CAPTURE_STATUS_NONE) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      stream->capturing_thread != ::gettid()) {
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  }
  std::erase(state().capturing, stream);
  const bool intact = std::exchange(stream->capture, CU_STREAM_CAPTURE_STATUS_NONE) ==
                      CU_STREAM_CAPTURE_STATUS_ACTIVE;
  static CUgraph_st only_graph;
  if (graph != nullptr) *graph = intact ? &only_graph : nullptr;
  return intact ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphDestroy(CUgraph graph) {
  const Call call(Call::driver);
  if (const CUresult error = call.error()) return error;
  return graph != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  const Stream stream = find_stream(handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (implied_capture(stream) != nullptr) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *status = stream->capture;
  return CUDA_SUCCESS;
}
