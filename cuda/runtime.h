// The calls that Ferrule makes to CUDA, with handles that free themselves.
//
// Any thread may make them. Each runs in the context that it is given, and leaves the thread's own
// context as it was. So none creates a context on a device that the program does not use.
#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "cuda/flag.h"
#include "engine/base/clock.h"

struct CUctx_st;
struct CUevent_st;

namespace ferrule::cuda {

using Context = CUctx_st*;

struct Device {
  int ordinal = 0;
  Context context = nullptr;
  /// Whether the memory that led to it is managed, so that other devices may use it too.
  bool is_managed = false;
};

struct Destroy {
  Context context = nullptr;

  void operator()(CUevent_st* event) const;
  void operator()(CUstream_st* stream) const;
  void operator()(std::byte* pinned) const;
};

using Event = std::unique_ptr<CUevent_st, Destroy>;
using Stream = std::unique_ptr<CUstream_st, Destroy>;
/// Keeps host memory page-locked for all devices. It does not own the memory.
using Pin = std::unique_ptr<std::byte, Destroy>;

enum class Direction : std::uint8_t { to_host, to_device };

struct Copy {
  Direction direction = Direction::to_host;
  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  std::size_t bytes = 0;
};

/// Anybody's stream, with the context that gives the default streams their meaning.
struct Queue {
  Context context = nullptr;
  CudaStream stream = nullptr;

  bool operator==(const Queue&) const = default;
};

inline Queue queue_of(const Stream& stream) { return {stream.get_deleter().context, stream.get()}; }

/// How long to sleep before asking again about a stream that has been awaited for that long.
Duration pause_after(Duration waited);

/// The context that the CUDA runtime uses for that device. This creates it if nobody has yet.
Result<Context> primary_context(int device);
/// Empty for anything but device and managed memory.
Result<std::optional<Device>> device_of(const std::byte* address);
/// Fails if a kernel has faulted, after which no stream of the context moves.
Result<void> check_health(Context context);

Result<void*> allocate(int device, std::size_t bytes);
Result<void> deallocate(void* data);
/// The memory is whole pages, and a forked child no longer gets them.
Result<Pin> pin(Context context, std::span<std::byte> memory);

/// It does not synchronise with the default stream.
Result<Stream> make_stream(Context context);
Result<void> check_not_captured(Queue queue);
/// An event behind the work that is now queued.
Result<Event> mark(Queue queue);
Result<bool> has_passed(const Event& event);
Result<void> synchronize(Queue queue);

// These add work to a stream. A flag lies in pinned memory.

Result<void> enqueue_copy(Queue queue, const Copy& copy);
/// A thread of the driver's copies from host memory to host memory.
Result<void> enqueue_host_copy(Queue queue, std::byte* target, std::span<const std::byte> source);
Result<void> enqueue_raise(Queue queue, Flag flag);
Result<void> enqueue_wait(Queue queue, Flag flag);

}  // namespace ferrule::cuda
