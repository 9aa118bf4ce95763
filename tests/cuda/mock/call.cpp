// Starting the driver, and what every call goes through.
#include <pthread.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <sstream>

#include "tests/cuda/mock/state.h"

namespace mock {
namespace {

enum class Phase { fresh, started, forked };
std::atomic<Phase> phase{Phase::fresh};

/// In lower case and without spaces.
std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  std::string clean = value != nullptr ? value : otherwise;
  std::erase_if(clean, [](unsigned char letter) { return std::isspace(letter) != 0; });
  for (char& letter : clean) letter = static_cast<char>(std::tolower(letter));
  return clean;
}

CUresult read_environment() {
  std::istringstream traps(setting("MOCK_CUDA_TRAPS", ""));
  for (std::string trap; std::getline(traps, trap, ',');) {
    if (trap == "blocking_calls") {
      controls().blocking_calls = 1;
    } else if (trap == "one_queue") {
      controls().one_queue = 1;
    } else if (!trap.empty()) {
      std::fprintf(stderr, "MOCK_CUDA_TRAPS has '%s', and not blocking_calls or one_queue\n",
                   trap.c_str());
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  const std::string devices = setting("MOCK_CUDA_DEVICES", "4");
  if (devices.size() != 1 || devices[0] < '0' || devices[0] > '0' + cuda_mock_max_devices) {
    std::fprintf(stderr, "MOCK_CUDA_DEVICES is '%s', and not a number from 0 to %d\n",
                 devices.c_str(), cuda_mock_max_devices);
    return CUDA_ERROR_INVALID_VALUE;
  }
  state().devices = setting("CUDA_VISIBLE_DEVICES", "all").empty() ? 0 : devices[0] - '0';
  return state().devices == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

const char* words_for(CUresult error) {
  switch (error) {
    case CUDA_SUCCESS:
      return "no error";
    case CUDA_ERROR_INVALID_VALUE:
      return "invalid argument";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "out of memory";
    case CUDA_ERROR_NOT_INITIALIZED:
      return "initialization error";
    case CUDA_ERROR_NO_DEVICE:
      return "no CUDA-capable device is detected";
    case CUDA_ERROR_INVALID_DEVICE:
      return "invalid device ordinal";
    case CUDA_ERROR_INVALID_CONTEXT:
      return "invalid device context";
    case CUDA_ERROR_INVALID_HANDLE:
      return "invalid resource handle";
    case CUDA_ERROR_ILLEGAL_STATE:
      return "the operation is not allowed in this state";
    case CUDA_ERROR_NOT_READY:
      return "device not ready";
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
      return "context is destroyed";
    case CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
      return "the memory is pinned already";
    case CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED:
      return "the memory is not pinned";
    case CUDA_ERROR_LAUNCH_FAILED:
      return "unspecified launch failure";
    case CUDA_ERROR_NOT_PERMITTED:
      return "operation not permitted";
    case CUDA_ERROR_NOT_SUPPORTED:
      return "operation not supported";
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
      return "a capture forbids the operation";
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
      return "an earlier error has spoiled the capture";
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
      return "the legacy stream would depend on a capture";
    case CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD:
      return "another thread began the capture";
    case CUDA_ERROR_CAPTURED_EVENT:
      return "the event was recorded in a capture";
    default:
      return nullptr;
  }
}

}  // namespace

State& state() {
  // Never destroyed, since the threads of streams run until the process ends.
  static auto* const instance = new State();
  return *instance;
}

Call::Call(Needs needs) {
  ++controls().driver_calls;
  // This comes before the mutex, which a forked child may have inherited locked.
  if (phase != Phase::started || on_stream_thread) {
    refusal_ = on_stream_thread ? CUDA_ERROR_NOT_PERMITTED : CUDA_ERROR_NOT_INITIALIZED;
    return;
  }
  lock_ = std::unique_lock(state().mutex);
  wait([] { return !state().in_blocking_call; });
  if (needs == driver) return;
  if (current_context() == nullptr) {
    refusal_ = CUDA_ERROR_INVALID_CONTEXT;
  } else if (current_context()->references == 0) {
    refusal_ = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  }
}

CUresult Call::error() const {
  return refusal_ == CUDA_SUCCESS && state().broken ? CUDA_ERROR_LAUNCH_FAILED : refusal_;
}

void Call::wait(const std::function<bool()>& condition) {
  if (condition()) return;
  ++controls().blocked_calls;
  state().progress.wait(lock_, condition);
  --controls().blocked_calls;
}

void Call::block_others_until_idle() {
  if (controls().blocking_calls == 0) return;
  state().in_blocking_call = true;
  wait([] { return state().busy.empty(); });
  state().in_blocking_call = false;
  state().progress.notify_all();
}

}  // namespace mock

using namespace mock;

CudaMockControls* cuda_mock_controls() {
  static CudaMockControls instance{.copies_until_failure = LONG_MAX};
  return &instance;
}

CUresult cuInit(unsigned flags) {
  ++controls().driver_calls;
  if (phase == Phase::forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  static const CUresult outcome = [] {
    if (const CUresult error = read_environment()) return error;
    for (int device = 0; device < state().devices; ++device)
      state().contexts[device].device = device;
    ::pthread_atfork(nullptr, nullptr, [] { phase = Phase::forked; });
    phase = Phase::started;
    return CUDA_SUCCESS;
  }();
  return outcome;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** words) {
  *words = words_for(error);
  return *words != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
