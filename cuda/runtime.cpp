#include "cuda/runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>

#include "cuda/driver.h"
#include "engine/base/diagnostics.h"

namespace ferrule::cuda {
namespace {

/// Whoever has a context has loaded the driver.
const Driver& loaded() { return *driver(); }

DeviceAddress address_of(const void* data) { return reinterpret_cast<DeviceAddress>(data); }

/// Gives the first status that is not a success.
template <class Call>
Status in_context(Context context, const Call& call) {
  if (const Status pushed = loaded().push_context(context)) return pushed;
  // In the default mode, some of our calls would spoil a graph that the program is capturing.
  int mode = relaxed_capture_mode;
  const bool relaxed = loaded().exchange_capture_mode(&mode) == 0;
  const Status status = call(loaded());
  if (relaxed) loaded().exchange_capture_mode(&mode);
  loaded().pop_context(&context);
  return status;
}

template <class Call>
Result<void> run(Context context, std::string_view action, const Call& call) {
  return check(in_context(context, call), action);
}

Result<Event> make_event(Context context) {
  CUevent_st* event = nullptr;
  const auto made = run(context, "create an event", [&](const Driver& cuda) {
    return cuda.create_event(&event, event_without_timing);
  });
  if (!made) return made.error();
  return Event(event, {context});
}

Result<void> enqueue_flag(Queue queue, Flag flag, decltype(Driver::write_word) Driver::*operation,
                          unsigned mode) {
  return run(queue.context, "order a call on the stream", [&](const Driver& cuda) {
    DeviceAddress word = 0;
    if (const Status mapped = cuda.get_device_address(&word, flag.word, 0)) return mapped;
    return (cuda.*operation)(queue.stream, word, flag.ticket, mode);
  });
}

}  // namespace

void Destroy::operator()(CUevent_st* event) const {
  in_context(context, [&](const Driver& cuda) { return cuda.destroy_event(event); });
}

void Destroy::operator()(CUstream_st* stream) const {
  in_context(context, [&](const Driver& cuda) { return cuda.destroy_stream(stream); });
}

void Destroy::operator()(std::byte* pinned) const {
  in_context(context, [&](const Driver& cuda) { return cuda.unpin(pinned); });
}

Duration pause_after(Duration waited) {
  return std::min<Duration>(waited / 8, std::chrono::microseconds(250));
}

Result<Context> primary_context(int device) {
  if (!driver()) return driver().error();
  struct Retained {
    std::mutex mutex;
    std::map<int, Context> contexts;
  };
  // They are never released, since device memory may be freed as late as the end of the process.
  static auto* const retained = new Retained();
  const std::lock_guard lock(retained->mutex);
  Context& context = retained->contexts[device];
  if (context != nullptr) return context;
  int handle = 0;
  Context found = nullptr;
  Status status = loaded().get_device(&handle, device);
  if (status == 0) status = loaded().retain_primary_context(&found, handle);
  if (status != 0) return check(status, fmt::format("use device {}", device)).error();
  return context = found;
}

Result<std::optional<Device>> device_of(const std::byte* address) {
  if (!driver()) return driver().error();
  Device device;
  unsigned type = 0;
  unsigned managed = 0;
  int attributes[] = {context_attribute, ordinal_attribute, memory_type_attribute,
                      managed_attribute};
  void* values[] = {&device.context, &device.ordinal, &type, &managed};
  const Status status =
      loaded().get_pointer_attributes(std::size(values), attributes, values, address_of(address));
  if (status != 0) return check(status, "look up device memory").error();
  if (type != device_memory_type && managed == 0) return std::optional<Device>();
  device.is_managed = managed != 0;
  // Memory from a pool or from the virtual memory calls belongs to a device, and to no context.
  if (device.context == nullptr) {
    const auto primary = primary_context(device.ordinal);
    if (!primary) return primary.error();
    device.context = *primary;
  }
  return std::optional(device);
}

Result<void> check_health(Context context) {
  const auto event = make_event(context);
  const Result<bool> passed = event ? has_passed(*event) : event.error();
  return passed ? Result<void>() : passed.error();
}

Result<void*> allocate(int device, std::size_t bytes) {
  const auto context = primary_context(device);
  if (!context) return context.error();
  if (bytes == 0) return nullptr;
  DeviceAddress address = 0;
  const auto allocated = run(*context, fmt::format("allocate {} bytes on device {}", bytes, device),
                             [&](const Driver& cuda) { return cuda.allocate(&address, bytes); });
  if (!allocated) return allocated.error();
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Result<void> deallocate(void* data) {
  const auto found = device_of(static_cast<const std::byte*>(data));
  if (!found) return found.error();
  const std::optional<Device> device = *found;
  if (!device) return invalid("the memory to free is not on a device");
  return run(device->context, "free device memory",
             [&](const Driver& cuda) { return cuda.deallocate(address_of(data)); });
}

Result<Pin> pin(Context context, std::span<std::byte> memory) {
  // A fork would copy all pinned pages at once. On older kernels it would even leave the device
  // with the child's pages.
  if (::madvise(memory.data(), memory.size(), MADV_DONTFORK) != 0) {
    return system_error("cannot keep pinned memory out of forks", errno);
  }
  const auto pinned = run(context, "pin host memory", [&](const Driver& cuda) {
    return cuda.pin(memory.data(), memory.size(), pin_for_all_contexts | pin_and_map);
  });
  if (!pinned) return pinned.error();
  return Pin(memory.data(), {context});
}

Result<Stream> make_stream(Context context) {
  CudaStream stream = nullptr;
  const auto made = run(context, "create a stream", [&](const Driver& cuda) {
    return cuda.create_stream(&stream, non_blocking_stream);
  });
  if (!made) return made.error();
  return Stream(stream, {context});
}

Result<void> check_not_captured(Queue queue) {
  int capture = not_capturing;
  const Status status = in_context(queue.context, [&](const Driver& cuda) {
    return cuda.get_capture_status(queue.stream, &capture);
  });
  // The default stream gives an error, while a stream that it would wait for is being captured.
  if (status != implicit_capture && capture == not_capturing) {
    return check(status, "use the stream");
  }
  return invalid("the stream is being captured, and a call cannot be part of a CUDA graph");
}

Result<Event> mark(Queue queue) {
  auto event = make_event(queue.context);
  if (!event) return event;
  const auto recorded =
      run(queue.context, "use the stream with the device of the memory",
          [&](const Driver& cuda) { return cuda.record_event(event->get(), queue.stream); });
  if (!recorded) return recorded.error();
  return event;
}

Result<bool> has_passed(const Event& event) {
  const Status status = in_context(event.get_deleter().context, [&](const Driver& cuda) {
    return cuda.query_event(event.get());
  });
  if (status == 0 || status == not_ready) return status == 0;
  return check(status, "finish the work on a stream").error();
}

Result<void> synchronize(Queue queue) {
  return run(queue.context, "finish the work on a stream",
             [&](const Driver& cuda) { return cuda.synchronize_stream(queue.stream); });
}

Result<void> enqueue_copy(Queue queue, const Copy& copy) {
  if (copy.direction == Direction::to_host) {
    return run(queue.context, "copy from the device", [&](const Driver& cuda) {
      return cuda.copy_to_host(copy.target, address_of(copy.source), copy.bytes, queue.stream);
    });
  }
  return run(queue.context, "copy to the device", [&](const Driver& cuda) {
    return cuda.copy_to_device(address_of(copy.target), copy.source, copy.bytes, queue.stream);
  });
}

/// The driver may run the host functions of all streams in one queue, which is harmless for one
/// that waits for nothing.
Result<void> enqueue_host_copy(Queue queue, std::byte* target, std::span<const std::byte> source) {
  using Order = std::pair<std::byte*, std::span<const std::byte>>;
  const HostFunction carry_out = [](void* given) {
    const std::unique_ptr<Order> order(static_cast<Order*>(given));
    std::memcpy(order->first, order->second.data(), order->second.size());
  };
  auto order = std::make_unique<Order>(target, source);
  auto enqueued = run(queue.context, "copy on the host", [&](const Driver& cuda) {
    return cuda.run_on_host(queue.stream, carry_out, order.get());
  });
  if (enqueued) std::ignore = order.release();
  return enqueued;
}

Result<void> enqueue_raise(Queue queue, Flag flag) {
  return enqueue_flag(queue, flag, &Driver::write_word, write_behind_barrier);
}

Result<void> enqueue_wait(Queue queue, Flag flag) {
  return enqueue_flag(queue, flag, &Driver::wait_for_word, wait_until_at_least);
}

}  // namespace ferrule::cuda
