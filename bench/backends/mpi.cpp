// ferrule-bench-mpi: OpenMPI under the same loop. Start it with mpirun, which also tunes it.
#include <mpi.h>

#include <climits>
#include <stdexcept>

#include "bench/harness/measure.h"

namespace ferrule::bench {
namespace {

MPI_Datatype mpi_type(DataType type) {
  const MPI_Datatype types[] = {MPI_INT8_T,        MPI_UINT8_T,       MPI_INT16_T, MPI_UINT16_T,
                                MPI_INT32_T,       MPI_UINT32_T,      MPI_INT64_T, MPI_UINT64_T,
                                MPI_DATATYPE_NULL, MPI_DATATYPE_NULL, MPI_FLOAT,   MPI_DOUBLE};
  return types[static_cast<std::size_t>(type)];
}

MPI_Op mpi_op(Op op) {
  const MPI_Op ops[] = {MPI_SUM,  MPI_OP_NULL, MPI_PROD, MPI_MIN,    MPI_MAX,
                        MPI_BAND, MPI_BOR,     MPI_BXOR, MPI_OP_NULL};
  return ops[static_cast<std::size_t>(op)];
}

// MPI's default error handler ends the job, so no status is looked at.
class MpiBackend final : public Backend {
 public:
  using Backend::Backend;

  [[nodiscard]] bool supports(const Case& what, bool in_place) const override {
    return mpi_type(what.type) != MPI_DATATYPE_NULL && mpi_op(what.op) != MPI_OP_NULL &&
           what.input_count() <= INT_MAX && (in_place || what.collective != Collective::broadcast);
  }

  Operation prepare(const Call& call) override {
    const bool at_front = call.in_place && call.collective == Collective::reduce_scatter;
    return {[this, call] { run(call); }, at_front ? call.input : call.output};
  }

  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  void maximum(std::span<double> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
  }

 private:
  int run(const Call& call) const {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Datatype type = mpi_type(call.type);
    MPI_Op op = mpi_op(call.op);
    const auto count = static_cast<int>(call.count);
    const bool in_place = call.in_place && (!call.shape().rooted || rank == call.root);
    const void* input = in_place ? MPI_IN_PLACE : call.input;
    switch (call.collective) {
      case Collective::all_reduce:
        return MPI_Allreduce(input, call.output, count, type, op, world);
      case Collective::all_gather:
        return MPI_Allgather(input, count, type, call.output, count, type, world);
      case Collective::reduce_scatter:
        // MPI_Reduce_scatter_block has no ring algorithm.
        return MPI_Reduce_scatter(input, in_place ? call.input : call.output,
                                  std::vector<int>(peers, count).data(), type, op, world);
      case Collective::broadcast:
        return MPI_Bcast(call.output, count, type, call.root, world);
      case Collective::reduce:
        return MPI_Reduce(input, call.output, count, type, op, call.root, world);
      case Collective::gather:
        return MPI_Gather(input, count, type, call.output, count, type, call.root, world);
      case Collective::scatter:
        return MPI_Scatter(call.input, count, type, in_place ? MPI_IN_PLACE : call.output, count,
                           type, call.root, world);
      case Collective::all_to_all:
        return MPI_Alltoall(input, count, type, call.output, count, type, world);
      case Collective::scan:
        return MPI_Scan(input, call.output, count, type, op, world);
      case Collective::sendrecv:
        return MPI_Sendrecv(input, count, type, next(), 0, call.output, count, type, previous(), 0,
                            world, MPI_STATUS_IGNORE);
      case Collective::barrier:
        break;
    }
    return MPI_Barrier(world);
  }
};

void run_peer(const Options& options) {
  int rank = 0;
  int peers = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &peers);
  if (peers != options.peers) throw std::runtime_error("start this program with mpirun -n PEERS");
  MpiBackend backend(rank, peers);
  run_cases(backend, options);
  MPI_Finalize();
}

}  // namespace
}  // namespace ferrule::bench

int main(int argc, char** argv) {
  using namespace ferrule::bench;
  return run_program(Program::mpi, argc, argv, run_peer);
}
