// Controls and counters of the mock of the CUDA driver, for C, C++ and ctypes.
//
// The mock is a libcuda.so.1. Its device memory faults when the host touches it, and each stream is
// a thread that pauses at seeded points, so work ends late, and out of order across streams.
// MOCK_CUDA_DEVICES gives the number of devices (4), and MOCK_CUDA_TRAPS a list of traps to set.
#pragma once

#ifdef __cplusplus
#include <atomic>
using CudaMockWord = std::atomic<long>;
extern "C" {
#else
typedef _Atomic long CudaMockWord;
#endif

enum { cuda_mock_max_devices = 8 };

/// Every field is a `long`, and a new one goes at the end, so that a ctypes.Structure may list only
/// the first ones. They belong to one process.
struct CudaMockControls {
  /// A trap: freeing, pinning, unpinning and cuModuleLoadData, which stands for the lazy loading of
  /// a kernel, wait until all streams are idle. Meanwhile every other call of the driver waits too.
  CudaMockWord blocking_calls;
  /// A trap: all streams of a device run in the order of submission, so a wait holds up them all.
  CudaMockWord one_queue;
  /// While set, no asynchronous copy between the host and a device is carried out.
  CudaMockWord hold_copies;
  /// The copy of that kind after this many fails.
  CudaMockWord copies_until_failure;
  /// That failure shows late, drops all queued work and spoils all later calls, as a fault on a
  /// device does. Otherwise the call that starts the copy is refused.
  CudaMockWord failure_is_fatal;
  CudaMockWord refuse_pinning;
  /// Memory that is allocated while this is set reports no context, as that of cuMemMap does.
  CudaMockWord hide_contexts;

  /// Asynchronous copies between the host and a device, and those of them without pinned memory.
  CudaMockWord copies_started;
  CudaMockWord pageable_copies;
  CudaMockWord event_queries;
  /// Allocations, pins, streams and events that exist now.
  CudaMockWord live_handles;
  CudaMockWord pinned_bytes;
  /// These only count up.
  CudaMockWord pins;
  CudaMockWord streams_created;
  CudaMockWord driver_calls;
  CudaMockWord contexts_created[cuda_mock_max_devices];
  /// The pins and streams of threads other than the process's first.
  CudaMockWord made_off_main_thread;
  /// Where the latest pin starts.
  CudaMockWord last_pin_address;
  /// Calls that wait now: for a stream, for room in a launch queue, or in a trap.
  CudaMockWord blocked_calls;
};

/// It may be called before cuInit, and does not count as a call of the driver.
__attribute__((visibility("default"))) struct CudaMockControls* cuda_mock_controls(void);

#ifdef __cplusplus
}
#endif
