// ferrule-bench-nccl: any libnccl.so.2 under the same loop, NVIDIA's or Ferrule's, over sockets.
//
// The ranks also form a group of Ferrule's, which carries the unique id and lines them up.
#include <dlfcn.h>
#include <fmt/format.h>
#include <nccl.h>

#include <csignal>
#include <cstdlib>
#include <map>
#include <stdexcept>

#include "bench/backends/ferrule/device_backend.h"
#include "bench/harness/measure.h"

namespace ferrule::bench {
namespace {

const std::map<DataType, ncclDataType_t> nccl_types = {
    {DataType::int8, ncclInt8},       {DataType::uint8, ncclUint8},
    {DataType::int32, ncclInt32},     {DataType::uint32, ncclUint32},
    {DataType::int64, ncclInt64},     {DataType::uint64, ncclUint64},
    {DataType::float16, ncclFloat16}, {DataType::bfloat16, ncclBfloat16},
    {DataType::float32, ncclFloat32}, {DataType::float64, ncclFloat64}};

const std::map<Op, ncclRedOp_t> nccl_ops = {{Op::sum, ncclSum},
                                            {Op::avg, ncclAvg},
                                            {Op::prod, ncclProd},
                                            {Op::min, ncclMin},
                                            {Op::max, ncclMax}};

/// Each of these holds unless the environment has the variable already.
void choose_sockets(const Options& options, int rank) {
  const auto set = [](const char* name, const std::string& value) {
    checked(::setenv(name, value.c_str(), 0), "setenv");
  };
  for (const char* name : {"NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"})
    set(name, "1");
  for (const char* name : {"NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_RAS_ENABLE"})
    set(name, "0");
  set("NCCL_NET", "Socket");
  set("NCCL_SOCKET_NTHREADS", "4");
  set("NCCL_NSOCKS_PERTHREAD", "2");
  set("NCCL_DEBUG", "WARN");
  set("FERRULE_TRANSPORT", "tcp");
  if (!options.join.master.empty()) return;
  set("NCCL_SOCKET_IFNAME", "lo");
  // NCCL refuses two ranks on one GPU of one host, and this name is how it tells hosts apart.
  set("NCCL_HOSTID", fmt::format("ferrule-bench-{}", rank));
}

/// NCCL waits for ever for a rank that does not come, so this ends the process after --timeout.
class Deadline {
 public:
  explicit Deadline(const Options& options) {
    ::alarm(std::chrono::ceil<std::chrono::seconds>(options.timeout).count());
  }
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;
  ~Deadline() { ::alarm(0); }

  static void expire(int /*signal*/) {
    constexpr std::string_view words = "a call of NCCL did not end within --timeout\n";
    std::ignore = ::write(STDERR_FILENO, words.data(), words.size());
    ::_exit(EXIT_FAILURE);
  }
};

class Nccl {
  void* find(const char* symbol) const {
    void* function = library_ != nullptr ? ::dlsym(library_, symbol) : nullptr;
    if (function != nullptr) return function;
    throw std::runtime_error(fmt::format("cannot load NCCL: {}", ::dlerror()));
  }

  void* library_;

 public:
  explicit Nccl(const std::string& path) : library_(::dlopen(path.c_str(), RTLD_NOW)) {}

  void check(ncclResult_t result) const {
    if (result == ncclSuccess) return;
    throw std::runtime_error(fmt::format("NCCL: {}: {}", describe(result), last_error(nullptr)));
  }

// NOLINTBEGIN(bugprone-macro-parentheses): it declares a name.
#define FERRULE_NCCL_FUNCTION(name, symbol) \
  decltype(&symbol) name = reinterpret_cast<decltype(&symbol)>(find(#symbol))
  // NOLINTEND(bugprone-macro-parentheses)
  FERRULE_NCCL_FUNCTION(get_version, ncclGetVersion);
  FERRULE_NCCL_FUNCTION(describe, ncclGetErrorString);
  FERRULE_NCCL_FUNCTION(last_error, ncclGetLastError);
  FERRULE_NCCL_FUNCTION(get_unique_id, ncclGetUniqueId);
  FERRULE_NCCL_FUNCTION(init_rank, ncclCommInitRank);
  FERRULE_NCCL_FUNCTION(get_async_error, ncclCommGetAsyncError);
  FERRULE_NCCL_FUNCTION(destroy, ncclCommDestroy);
  FERRULE_NCCL_FUNCTION(group_start, ncclGroupStart);
  FERRULE_NCCL_FUNCTION(group_end, ncclGroupEnd);
  FERRULE_NCCL_FUNCTION(all_reduce, ncclAllReduce);
  FERRULE_NCCL_FUNCTION(all_gather, ncclAllGather);
  FERRULE_NCCL_FUNCTION(reduce_scatter, ncclReduceScatter);
  FERRULE_NCCL_FUNCTION(broadcast, ncclBroadcast);
  FERRULE_NCCL_FUNCTION(reduce, ncclReduce);
  FERRULE_NCCL_FUNCTION(send, ncclSend);
  FERRULE_NCCL_FUNCTION(receive, ncclRecv);
#undef FERRULE_NCCL_FUNCTION
};

class NcclBackend final : public DeviceBackend {
 public:
  NcclBackend(FerruleBackend& host, const Device& device, const Nccl& nccl, ncclComm_t comm,
              const Options& options)
      : DeviceBackend(host, device,
                      [&](const Call& on_device, const Call&) {
                        const Deadline deadline(options);
                        nccl.check(enqueue(on_device));
                        device.synchronize();
                        ncclResult_t outcome = ncclSuccess;
                        nccl.check(nccl.get_async_error(comm_, &outcome));
                        nccl.check(outcome);
                      }),
        nccl_(nccl),
        comm_(comm),
        stream_(device.stream) {}

  [[nodiscard]] bool supports(const Case& what, bool in_place) const override {
    using enum Collective;
    const Collective collective = what.collective;
    if (collective == scan || collective == barrier) return false;
    if (in_place && (collective == gather || collective == scatter || collective == all_to_all)) {
      return false;
    }
    return nccl_types.contains(what.type) && nccl_ops.contains(what.op);
  }
  std::optional<History> history() override { return std::nullopt; }

 private:
  ncclResult_t enqueue(const Call& call) {
    const ncclDataType_t type = nccl_types.at(call.type);
    const ncclRedOp_t op = nccl_ops.at(call.op);
    switch (call.collective) {
      case Collective::all_reduce:
        return nccl_.all_reduce(call.input, call.output, call.count, type, op, comm_, stream_);
      case Collective::all_gather:
        return nccl_.all_gather(call.input, call.output, call.count, type, comm_, stream_);
      case Collective::reduce_scatter:
        return nccl_.reduce_scatter(call.input, call.output, call.count, type, op, comm_, stream_);
      case Collective::broadcast:
        return nccl_.broadcast(call.input, call.output, call.count, type, call.root, comm_,
                               stream_);
      case Collective::reduce:
        return nccl_.reduce(call.input, call.output, call.count, type, op, call.root, comm_,
                            stream_);
      default:
        return enqueue_messages(call, type);
    }
  }

  /// NCCL before 2.28 has the other collectives only as a group of messages.
  ncclResult_t enqueue_messages(const Call& call, ncclDataType_t type) {
    const auto goes = [&](int sender, int receiver) {
      if (call.collective == Collective::gather) return receiver == call.root;
      if (call.collective == Collective::scatter) return sender == call.root;
      return call.collective == Collective::all_to_all || receiver == (sender + 1) % peers;
    };
    nccl_.check(nccl_.group_start());
    for (int peer = 0; peer < peers; ++peer) {
      const std::size_t offset = peer * call.part_bytes();
      std::byte* input = call.input + (call.shape().input_per_rank ? offset : 0);
      std::byte* output = call.output + (call.shape().output_per_rank ? offset : 0);
      if (goes(rank, peer)) nccl_.check(nccl_.send(input, call.count, type, peer, comm_, stream_));
      if (goes(peer, rank))
        nccl_.check(nccl_.receive(output, call.count, type, peer, comm_, stream_));
    }
    return nccl_.group_end();
  }

  const Nccl& nccl_;
  ncclComm_t comm_;
  CudaStream stream_;
};

void run_nccl_peer(Communicator& communicator, const Options& options) {
  const int rank = communicator.rank();
  choose_sockets(options, rank);
  const Nccl nccl(options.library);
  const Device device(rank);
  std::signal(SIGALRM, Deadline::expire);

  ncclUniqueId id{};
  if (rank == 0) nccl.check(nccl.get_unique_id(&id));
  communicator.broadcast(borrow_mut(reinterpret_cast<std::uint8_t*>(&id), sizeof id), 0)
      .wait()
      .value();
  ncclComm_t comm = nullptr;
  {
    const Deadline deadline(options);
    nccl.check(nccl.init_rank(&comm, communicator.size(), id, rank));
  }

  FerruleBackend host(communicator, options);
  NcclBackend backend(host, device, nccl, comm, options);
  run_cases(backend, options);
  if (rank == 0) {
    int version = 0;
    nccl.check(nccl.get_version(&version));
    fmt::print("# Library              : {}, version {}\n", options.library, version);
    device.print();
  }
  const Deadline deadline(options);
  nccl.check(nccl.destroy(comm));
}

}  // namespace
}  // namespace ferrule::bench

int main(int argc, char** argv) {
  using namespace ferrule::bench;
  return run_program(Program::nccl, argc, argv, [](const Options& options) {
    run_peers(options, [&](ferrule::Communicator& group) { run_nccl_peer(group, options); });
  });
}
