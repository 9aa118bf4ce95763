// The exported functions that put work on a stream. They check all that Ferrule would, because a
// call that Ferrule refuses also fails on the other ranks.
#include "engine/base/limits.h"
#include "nccl/group.h"
#include "nccl/handles.h"

namespace ferrule::nccl {
namespace {

/// The arguments that all calls have. A buffer is a number of parts, each of `count` elements.
class Call {
 public:
  Call(ncclComm_t handle, std::size_t count, ncclDataType_t type, cudaStream_t stream)
      : launch_{find_comm(handle), stream}, count_(count), type_(type_of(type)) {
    const Roster& roster = launch_.comm->roster();
    rank = roster.rank;
    ranks = roster.ranks;
    require(count <= max_buffer_bytes / size_of(type_), "a count of {} is over 32 TiB", count);
    part_bytes_ = count * size_of(type_);
  }

  /// Returns whether it is this rank.
  bool check_rank(int other, const char* role) const {
    require(other >= 0 && other < ranks, "the {} is {}, and the ranks are 0 to {}", role, other,
            ranks - 1);
    return other == rank;
  }

  Op reduce_by(ncclRedOp_t op) {
    launch_.reduction = launch_.comm->operators.find(op, type_);
    reduces_ = true;
    return launch_.reduction.op;
  }

  void exchange_with(int peer, Launch::Kind kind) {
    check_rank(peer, "peer");
    launch_.peer = peer;
    launch_.kind = kind;
  }

  /// With no parts, this rank does not use the buffer.
  [[nodiscard]] Borrow input(const void* data, int parts = 1) const {
    return buffer(data, parts, "send buffer");
  }

  [[nodiscard]] BorrowMut output(void* data, int parts = 1) const {
    const Borrow checked = buffer(data, parts, "receive buffer");
    return {checked.count > 0 ? data : nullptr, checked.count, checked.type, checked.memory};
  }

  /// In place, the smaller buffer is this rank's part of the larger.
  void check_overlap(const Borrow& input, const BorrowMut& output) const {
    const auto from = reinterpret_cast<std::uintptr_t>(input.data);
    const auto to = reinterpret_cast<std::uintptr_t>(output.data);
    const std::size_t element = size_of(input.type);
    if (from + input.count * element <= to || to + output.count * element <= from) return;
    const std::size_t shift = rank * part_bytes_;
    const bool is_in_place = input.count < output.count   ? from == to + shift
                             : input.count > output.count ? to == from + shift
                                                          : from == to;
    require(is_in_place, "the two buffers overlap, and not as this call does in place");
  }

  /// As in NCCL, a call without elements involves no other rank.
  void add_to(Group& group, decltype(Launch::start) start) {
    if (count_ == 0) return static_cast<void>(launch_.comm->communicator());
    launch_.start = std::move(start);
    group.add(std::move(launch_));
  }

  int rank = 0;
  int ranks = 0;

 private:
  /// NCCL only moves bytes unless it reduces, so ranks may name the same bytes by different types.
  Borrow buffer(const void* data, int parts, const char* role) const {
    const std::size_t bytes = parts * part_bytes_;
    if (bytes > 0) launch_.comm->device.check_holds(data, bytes, role);
    const DataType type = reduces_ ? type_ : DataType::uint8;
    return {bytes > 0 ? data : nullptr, bytes / size_of(type), type, MemoryKind::device};
  }

  Launch launch_;
  std::size_t count_;
  DataType type_;
  std::size_t part_bytes_ = 0;
  bool reduces_ = false;
};

/// `method` takes the two buffers, then the `extra` arguments, and then the options.
template <class... Extra>
void add_collective(
    Group& group, Call& call,
    std::type_identity_t<Pending (Communicator::*)(Borrow, BorrowMut, Extra..., const CallOptions&)>
        method,
    Borrow input, BorrowMut output, Extra... extra) {
  call.check_overlap(input, output);
  call.add_to(group, [=](Communicator& communicator, const CallOptions& options) {
    return (communicator.*method)(input, output, extra..., options);
  });
}

/// Describes the call to `body`, which adds it to the group.
template <class Body>
ncclResult_t enqueue(const char* function, ncclComm_t comm, std::size_t count, ncclDataType_t type,
                     cudaStream_t stream, const Body& body) {
  return grouped(function, [&](Group& group) {
    Call call(comm, count, type, stream);
    log(Level::trace, "{} of {} x {} on rank {} of {}", function, count, name_of(type_of(type)),
        call.rank, call.ranks);
    body(group, call);
  });
}

}  // namespace
}  // namespace ferrule::nccl

using namespace ferrule::nccl;
using ferrule::CallOptions;
using ferrule::Communicator;

ncclResult_t ncclGroupStart() {
  return guarded(__func__, [] { Group::of_this_thread().open(); });
}

ncclResult_t ncclGroupEnd() {
  return guarded(__func__, [] { return Group::of_this_thread().close(); });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded(__func__, [&] {
    const auto found = find_comm(comm);
    ncclRedOp_t& place = required(op, "place for the operator");
    require(scalar != nullptr, "the scalar is a null pointer");
    const bool is_on_device = residence == ncclScalarDevice;
    require(is_on_device || residence == ncclScalarHostImmediate, "the residence {} is unknown",
            static_cast<int>(residence));
    if (is_on_device) found->device.check_holds(scalar, size_of(type_of(type)), "scalar");
    using enum ferrule::MemoryKind;
    place = found->operators.add_premul_sum(scalar, type_of(type), is_on_device ? device : host);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return guarded(__func__, [&] { find_comm(comm)->operators.remove(op); });
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    const ferrule::Op by = call.reduce_by(op);
    add_collective<ferrule::Op>(group, call, &Communicator::all_reduce, call.input(input),
                                call.output(output), by);
  });
}

ncclResult_t ncclReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    const ferrule::Op by = call.reduce_by(op);
    const bool is_root = call.check_rank(root, "root");
    add_collective<ferrule::Op, int>(group, call, &Communicator::reduce, call.input(input),
                                     call.output(output, is_root ? 1 : 0), by, root);
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    const ferrule::Op by = call.reduce_by(op);
    add_collective<ferrule::Op>(group, call, &Communicator::reduce_scatter,
                                call.input(input, call.ranks), call.output(output), by);
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    const bool is_root = call.check_rank(root, "root");
    add_collective<int>(group, call, &Communicator::broadcast, call.input(input, is_root ? 1 : 0),
                        call.output(output), root);
  });
}

ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    add_collective<>(group, call, &Communicator::all_gather, call.input(input),
                     call.output(output, call.ranks));
  });
}

ncclResult_t ncclAlltoAll(const void* input, void* output, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    add_collective<>(group, call, &Communicator::all_to_all, call.input(input, call.ranks),
                     call.output(output, call.ranks));
  });
}

ncclResult_t ncclGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    const bool is_root = call.check_rank(root, "root");
    add_collective<int>(group, call, &Communicator::gather, call.input(input),
                        call.output(output, is_root ? call.ranks : 0), root);
  });
}

ncclResult_t ncclScatter(const void* input, void* output, std::size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    const bool is_root = call.check_rank(root, "root");
    add_collective<int>(group, call, &Communicator::scatter,
                        call.input(input, is_root ? call.ranks : 0), call.output(output), root);
  });
}

ncclResult_t ncclSend(const void* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    call.exchange_with(peer, Launch::Kind::send);
    const ferrule::Send message{call.input(input), peer};
    call.add_to(group, [message](Communicator& communicator, const CallOptions& options) {
      return communicator.send(message, options);
    });
  });
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, comm, count, type, stream, [&](Group& group, Call& call) {
    call.exchange_with(peer, Launch::Kind::receive);
    const ferrule::Receive message{call.output(output), peer};
    call.add_to(group, [message](Communicator& communicator, const CallOptions& options) {
      return communicator.receive(message, options);
    });
  });
}
