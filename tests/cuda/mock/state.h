// What the parts of the mock share. One mutex guards all of it, and only queued work runs without.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "tests/cuda/mock/controls.h"

namespace mock {

using Stream = std::shared_ptr<CUstream_st>;

/// A point in a stream, which is passed when that many of its tasks have ended.
struct Mark {
  Stream stream;
  std::size_t tasks = 0;

  [[nodiscard]] bool passed() const;
};

/// An allocation or a pin.
struct Region {
  enum class Kind { device, managed, registered, host_allocated };

  Kind kind;
  std::size_t size;
  /// Where the bytes are. The user knows this address, unless the memory is a device's.
  std::byte* bytes;
  /// It is 0 for a pin that is not mapped.
  CUdeviceptr device_address;
  CUcontext context;
  bool hides_context = false;

  [[nodiscard]] bool is_pin() const {
    return kind == Kind::registered || kind == Kind::host_allocated;
  }
};

struct Task {
  std::function<void()> work;
  /// Memory is not freed while a task refers to it.
  std::array<std::shared_ptr<Region>, 2> uses;
  std::vector<Mark> after;
  Stream stream;
};

/// Tasks that one thread carries out in order. The thread starts with the first of them.
struct Queue {
  std::deque<Task> tasks;
  std::condition_variable pushed;
  bool started = false;
  bool closed = false;
};

}  // namespace mock

struct CUctx_st {
  int device = 0;
  int references = 0;
  mock::Stream legacy_stream;
  std::map<pid_t, mock::Stream> thread_streams;
  std::shared_ptr<mock::Queue> only_queue = std::make_shared<mock::Queue>();
};

struct CUstream_st {
  CUcontext context = nullptr;
  /// Whether it and the legacy stream wait for each other.
  bool blocking = true;
  std::shared_ptr<mock::Queue> queue = std::make_shared<mock::Queue>();
  std::size_t submitted = 0;
  std::size_t finished = 0;

  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  pid_t capturing_thread = 0;
};

struct CUevent_st {
  CUcontext context = nullptr;
  mock::Mark mark;
  bool captured = false;
};

namespace mock {

using Regions = std::map<std::uintptr_t, std::shared_ptr<Region>>;

struct State {
  std::mutex mutex;
  /// Notified when a task ends, and when a blocking call lets the others in again.
  std::condition_variable progress;
  bool in_blocking_call = false;
  std::atomic<bool> broken{false};

  int devices = 0;
  std::array<CUctx_st, cuda_mock_max_devices> contexts;
  std::map<CUstream, Stream> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  /// The streams that have unfinished tasks, destroyed ones too, and those that are being captured.
  std::vector<Stream> busy;
  std::vector<Stream> capturing;
  Regions by_host_address;
  Regions by_device_address;
};

State& state();
inline CudaMockControls& controls() { return *cuda_mock_controls(); }

inline void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// The driver may not be called from a host function, which runs on such a thread.
inline thread_local bool on_stream_thread = false;

/// One call of the driver, which holds the mutex except while it waits.
class Call {
 public:
  enum Needs { driver, context };

  explicit Call(Needs needs = context);

  /// Why the call may not be made at all.
  [[nodiscard]] CUresult refusal() const { return refusal_; }
  /// The same, or else the fault that has spoiled the device.
  [[nodiscard]] CUresult error() const;

  void wait(const std::function<bool()>& condition);
  /// Plays the trap `blocking_calls`, if it is set.
  void block_others_until_idle();

 private:
  std::unique_lock<std::mutex> lock_;
  CUresult refusal_ = CUDA_SUCCESS;
};

// context.cpp
CUcontext current_context();
void count_creation(CudaMockWord& counter);

// queue.cpp
/// The end of the stream's work so far, and of the work that the legacy stream makes it wait for.
std::vector<Mark> ends_before(const Stream& stream);
bool all_passed(const std::vector<Mark>& marks);
CUresult enqueue(Call& call, const Stream& stream, Task task);

// stream.cpp
/// Null for a handle that is not a stream's.
Stream find_stream(CUstream handle);
CUresult synchronize(Call& call, const Stream& stream);

// capture.cpp
/// For a call that a capture forbids. If it is refused, it has spoiled the capture.
CUresult refuse_if_unsafe();
/// For a call that uses a stream, which may be the legacy one while another is being captured.
CUresult refuse_if_implicit(const Stream& stream);
CUresult spoil_capture(CUstream_st& stream);

// memory.cpp
/// The first region that has a byte of the range.
std::shared_ptr<Region> overlapping(const Regions& regions, std::uintptr_t start, std::size_t size);

}  // namespace mock
