// Collectives and messages.
#include "c/boundary.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

/// A failure here is a refusal, which keeps its place in the order of the collectives. Null stands
/// for a null communicator or a lack of memory.
template <class Call>
ferrule_pending* start(ferrule_communicator* comm, const ferrule_call_options* options, Call call) {
  ferrule_pending* pending = nullptr;
  guarded([&] {
    Communicator& communicator = required(comm, "comm");
    CallOptions converted;
    const bool usable = guarded([&] { converted = convert(options); }) == FERRULE_OK;
    pending =
        new ferrule_pending{usable ? call(converted) : communicator.refuse(ferrule_last_error())};
  });
  // A peer that left a call out would match each later one with the wrong call of the others.
  if (pending == nullptr && comm != nullptr) comm->abort();
  return pending;
}

/// A message has no place in that order.
template <class Call>
ferrule_pending* start_message(ferrule_communicator* comm, const ferrule_call_options* options,
                               Call call) {
  ferrule_pending* pending = nullptr;
  guarded([&] { pending = new ferrule_pending{call(required(comm, "comm"), convert(options))}; });
  return pending;
}

std::span<const size_t> counts_of(const size_t* counts, size_t ranks) {
  return {counts, counts != nullptr ? ranks : 0};
}

/// One batch stands for all of this thread's nested ones. It has no destructor, which at the end of
/// the thread would run after that of the library's own record of the batch.
alignas(StreamBatch) thread_local std::byte stream_batch[sizeof(StreamBatch)];
thread_local std::size_t stream_batch_depth = 0;

}  // namespace

void ferrule_stream_batch_begin() {
  if (stream_batch_depth++ == 0) new (stream_batch) StreamBatch();
}

ferrule_status ferrule_stream_batch_end() {
  if (stream_batch_depth == 0) {
    return fail(ErrorCode::invalid_argument, "this thread has not begun a stream batch");
  }
  if (--stream_batch_depth == 0)
    std::destroy_at(std::launder(reinterpret_cast<StreamBatch*>(stream_batch)));
  return FERRULE_OK;
}

ferrule_status ferrule_reserve_pinned(ferrule_communicator* comm, int device, size_t bytes) {
  return guarded([&] { required(comm, "comm").reserve_pinned(device, bytes).value(); });
}

bool ferrule_ready(const ferrule_pending* pending) {
  return pending == nullptr || pending->ready();
}

bool ferrule_ready_within(const ferrule_pending* pending, int64_t timeout) {
  return pending == nullptr || pending->ready_within(std::chrono::milliseconds(timeout));
}

ferrule_status ferrule_wait(ferrule_pending* pending, const ferrule_report** out) {
  if (pending == nullptr) {
    return guarded([] {
      throw Exception({ErrorCode::invalid_argument,
                       std::string("the operation did not start: ") + ferrule_last_error()});
    });
  }
  return guarded([&] {
    const Report report = std::move(*std::unique_ptr<ferrule_pending>(pending)).wait().value();
    give_record(out, [&](Arena& arena) {
      const auto keep_range = [&](const ReducedRange& range) {
        return arena.keep(ferrule_reduced_range{range.offset, range.count,
                                                arena.keep(arena.members(range.contributors))});
      };
      return ferrule_report{arena.keep(arena.members(report.contributors)),
                            report.epoch,
                            report.bytes_sent,
                            report.bytes_received,
                            report.waiting,
                            report.attempts,
                            report.source,
                            arena.array(report.ranges, keep_range),
                            report.ranges.size()};
    });
  });
}

ferrule_pending* ferrule_all_reduce(ferrule_communicator* comm, ferrule_buffer input,
                                    ferrule_buffer output, uint8_t op,
                                    const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->all_reduce(as_input(input), as_output(output), Op{op}, how);
  });
}

ferrule_pending* ferrule_barrier(ferrule_communicator* comm, const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) { return comm->barrier(how); });
}

ferrule_pending* ferrule_broadcast(ferrule_communicator* comm, ferrule_buffer input,
                                   ferrule_buffer output, int root,
                                   const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->broadcast(as_input(input), as_output(output), root, how);
  });
}

ferrule_pending* ferrule_reduce(ferrule_communicator* comm, ferrule_buffer input,
                                ferrule_buffer output, uint8_t op, int root,
                                const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->reduce(as_input(input), as_output(output), Op{op}, root, how);
  });
}

ferrule_pending* ferrule_all_gather(ferrule_communicator* comm, ferrule_buffer input,
                                    ferrule_buffer output, const size_t* counts, size_t ranks,
                                    const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    if (counts == nullptr) return comm->all_gather(as_input(input), as_output(output), how);
    return comm->all_gather(as_input(input), as_output(output), {counts, ranks}, how);
  });
}

ferrule_pending* ferrule_reduce_scatter(ferrule_communicator* comm, ferrule_buffer input,
                                        ferrule_buffer output, const size_t* counts, size_t ranks,
                                        uint8_t op, const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    if (counts == nullptr) {
      return comm->reduce_scatter(as_input(input), as_output(output), Op{op}, how);
    }
    return comm->reduce_scatter(as_input(input), as_output(output), {counts, ranks}, Op{op}, how);
  });
}

ferrule_pending* ferrule_gather(ferrule_communicator* comm, ferrule_buffer input,
                                ferrule_buffer output, int root,
                                const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->gather(as_input(input), as_output(output), root, how);
  });
}

ferrule_pending* ferrule_scatter(ferrule_communicator* comm, ferrule_buffer input,
                                 ferrule_buffer output, int root,
                                 const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->scatter(as_input(input), as_output(output), root, how);
  });
}

ferrule_pending* ferrule_all_to_all(ferrule_communicator* comm, ferrule_buffer input,
                                    const size_t* send_counts, ferrule_buffer output,
                                    const size_t* receive_counts, size_t ranks,
                                    const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    if (send_counts == nullptr && receive_counts == nullptr) {
      return comm->all_to_all(as_input(input), as_output(output), how);
    }
    return comm->all_to_all(as_input(input), counts_of(send_counts, ranks), as_output(output),
                            counts_of(receive_counts, ranks), how);
  });
}

ferrule_pending* ferrule_scan(ferrule_communicator* comm, ferrule_buffer input,
                              ferrule_buffer output, uint8_t op,
                              const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->scan(as_input(input), as_output(output), Op{op}, how);
  });
}

ferrule_pending* ferrule_exclusive_scan(ferrule_communicator* comm, ferrule_buffer input,
                                        ferrule_buffer output, uint8_t op,
                                        const ferrule_call_options* options) {
  return start(comm, options, [&](const CallOptions& how) {
    return comm->exclusive_scan(as_input(input), as_output(output), Op{op}, how);
  });
}

ferrule_pending* ferrule_count_waiting(ferrule_communicator* comm) {
  return start(comm, nullptr, [&](const CallOptions&) { return comm->count_waiting(); });
}

ferrule_pending* ferrule_refuse(ferrule_communicator* comm, const char* cause) {
  return start(comm, nullptr,
               [&](const CallOptions&) { return comm->refuse(cause != nullptr ? cause : ""); });
}

ferrule_pending* ferrule_send(ferrule_communicator* comm, ferrule_buffer data, int to, uint32_t tag,
                              const ferrule_call_options* options) {
  return start_message(comm, options, [&](Communicator& sender, const CallOptions& how) {
    return sender.send({as_input(data), to, tag}, how);
  });
}

ferrule_pending* ferrule_receive(ferrule_communicator* comm, ferrule_buffer data, int from,
                                 uint32_t tag, const ferrule_call_options* options) {
  return start_message(comm, options, [&](Communicator& receiver, const CallOptions& how) {
    return receiver.receive({as_output(data), from, tag}, how);
  });
}

ferrule_status ferrule_all_reduce_batch(ferrule_communicator* comm, const ferrule_buffer* buffers,
                                        size_t count, uint8_t op, size_t max_in_flight,
                                        const ferrule_call_options* options,
                                        ferrule_status* statuses) {
  std::vector<BorrowMut> borrows;
  CallOptions converted;
  const ferrule_status usable = guarded([&] {
    if (count > 0) required(buffers, "buffers");
    std::transform(buffers, buffers + count, std::back_inserter(borrows), as_output);
    converted = convert(options);
  });
  if (statuses != nullptr) std::fill_n(statuses, count, FERRULE_INVALID_ARGUMENT);
  if (usable != FERRULE_OK)
    return ferrule_wait(ferrule_refuse(comm, ferrule_last_error()), nullptr);
  return guarded([&] {
    const auto outcomes =
        required(comm, "comm").all_reduce_batch(borrows, Op{op}, max_in_flight, converted);
    for (std::size_t index = 0; statuses != nullptr && index < count; ++index) {
      statuses[index] = outcomes[index] ? 0 : static_cast<int>(outcomes[index].error().code);
    }
    for (const Result<Report>& outcome : outcomes) outcome.value();
  });
}
