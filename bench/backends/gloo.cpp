// ferrule-bench-gloo: Gloo under the same loop, over TCP.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/gather.h>
#include <gloo/math.h>
#include <gloo/reduce.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/scatter.h>
#include <gloo/transport/tcp/device.h>

#include <climits>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "bench/harness/children.h"
#include "bench/harness/measure.h"

namespace ferrule::bench {
namespace {

using Context = std::shared_ptr<gloo::Context>;
using Action = std::function<void()>;
using Kernel = void (*)(void*, const void*, const void*, std::size_t);

template <class T>
Kernel kernel_of(Op op) {
  if (op == Op::sum) return gloo::sum<T>;
  if (op == Op::prod) return gloo::product<T>;
  if (op == Op::min) return gloo::min<T>;
  if (op == Op::max) return gloo::max<T>;
  return nullptr;
}

template <class Settings>
Action repeat(const std::shared_ptr<Settings>& settings, auto collective) {
  return [settings, collective] { collective(*settings); };
}

// The algorithms that are classes, which bind their buffers once and work only in place.
template <class Algorithm, class... Extra>
Action repeat_class(const Context& context, const Call& call, const Extra&... extra) {
  const std::vector<float*> data = {reinterpret_cast<float*>(call.input)};
  const auto count = static_cast<int>(call.input_count());
  return [algorithm = std::make_shared<Algorithm>(context, data, count, extra...)] {
    algorithm->run();
  };
}

class GlooBackend final : public Backend {
 public:
  GlooBackend(const Context& context, const Options& options)
      : Backend(context->rank, context->size), context_(context), options_(options) {}

  [[nodiscard]] bool supports(const Case& what, bool in_place) const override {
    using enum Collective;
    const Collective collective = what.collective;
    if (collective == barrier) return true;
    if (collective == scan || what.count == 0 || peers == 1) return false;
    if (what.shape().reduces) {
      if (uses_class()) {
        return in_place && what.type == DataType::float32 && what.op == Op::sum &&
               what.input_count() <= INT_MAX &&
               (collective == all_reduce || (collective == reduce_scatter && is_halving()));
      }
      return (what.type == DataType::float32 || what.type == DataType::float64) &&
             kernel_of<float>(what.op) != nullptr && (in_place || collective != reduce_scatter);
    }
    return !in_place || collective == all_gather || collective == broadcast;
  }

  Operation prepare(const Call& call) override {
    if (!call.shape().reduces) return {prepare_movement(call), call.output};
    if (!uses_class()) {
      return {call.type == DataType::float32 ? prepare_reduction<float>(call)
                                             : prepare_reduction<double>(call),
              call.output};
    }
    if (call.collective == Collective::reduce_scatter) {
      const std::vector<int> counts(peers, static_cast<int>(call.count));
      return {repeat_class<gloo::ReduceScatterHalvingDoubling<float>>(context_, call, counts),
              call.input};
    }
    return {is_halving() ? repeat_class<gloo::AllreduceHalvingDoubling<float>>(context_, call)
                         : repeat_class<gloo::AllreduceRingChunked<float>>(context_, call),
            call.output};
  }

  void barrier() override { gloo::barrier(barrier_); }

  void maximum(std::span<double> values) override {
    gloo::AllreduceOptions settings(context_);
    settings.setOutput(values.data(), values.size());
    settings.setReduceFunction(kernel_of<double>(Op::max));
    gloo::allreduce(settings);
  }

 private:
  [[nodiscard]] bool is_halving() const { return options_.algorithm == "halving"; }
  [[nodiscard]] bool uses_class() const { return is_halving() || options_.algorithm == "chunked"; }

  // Gloo's functions have no reduce-scatter. In place, an all-reduce leaves the same result.
  template <class T>
  Action prepare_reduction(const Call& call) {
    const auto with_buffers = [&](auto settings) {
      if (!call.in_place) settings->setInput(reinterpret_cast<T*>(call.input), call.count);
      std::byte* output = call.in_place ? call.input : call.output;
      settings->setOutput(reinterpret_cast<T*>(output), call.input_count());
      settings->setReduceFunction(kernel_of<T>(call.op));
      settings->setMaxSegmentSize(options_.segment_bytes);
      return settings;
    };
    if (call.collective == Collective::reduce) {
      const auto settings = with_buffers(std::make_shared<gloo::ReduceOptions>(context_));
      settings->setRoot(call.root);
      return repeat(settings, gloo::reduce);
    }
    const auto settings = with_buffers(std::make_shared<gloo::AllreduceOptions>(context_));
    using Algorithm = gloo::AllreduceOptions::Algorithm;
    settings->setAlgorithm(options_.algorithm == "bcube" ? Algorithm::BCUBE : Algorithm::RING);
    return repeat(settings, gloo::allreduce);
  }

  Action prepare_movement(const Call& call) {
    const std::size_t part = call.part_bytes();
    const bool is_root = rank == call.root;
    switch (call.collective) {
      case Collective::all_gather: {
        const auto settings = std::make_shared<gloo::AllgatherOptions>(context_);
        if (!call.in_place) settings->setInput(call.input, part);
        settings->setOutput(call.output, call.bytes());
        return repeat(settings, gloo::allgather);
      }
      case Collective::broadcast: {
        const auto settings = std::make_shared<gloo::BroadcastOptions>(context_);
        if (is_root && !call.in_place) settings->setInput(call.input, part);
        settings->setOutput(call.output, part);
        settings->setRoot(call.root);
        return repeat(settings, gloo::broadcast);
      }
      case Collective::gather: {
        const auto settings = std::make_shared<gloo::GatherOptions>(context_);
        settings->setInput(call.input, part);
        if (is_root) settings->setOutput(call.output, call.bytes());
        settings->setRoot(call.root);
        return repeat(settings, gloo::gather);
      }
      case Collective::scatter: {
        const auto settings = std::make_shared<gloo::ScatterOptions>(context_);
        std::vector<std::byte*> parts(peers);
        for (int to = 0; to < peers; ++to) parts[to] = call.input + to * part;
        if (is_root) settings->setInputs(parts, part);
        settings->setOutput(call.output, part);
        settings->setRoot(call.root);
        return repeat(settings, gloo::scatter);
      }
      case Collective::all_to_all: {
        const auto settings = std::make_shared<gloo::AlltoallOptions>(context_);
        settings->setInput(call.input, call.bytes());
        settings->setOutput(call.output, call.bytes());
        return repeat(settings, gloo::alltoall);
      }
      case Collective::sendrecv:
        return [this, slot = context_->nextSlot(),
                input = std::shared_ptr(context_->createUnboundBuffer(call.input, part)),
                output = std::shared_ptr(context_->createUnboundBuffer(call.output, part))] {
          output->recv(previous(), slot);
          input->send(next(), slot);
          output->waitRecv();
          input->waitSend();
        };
      default:
        return [this] { barrier(); };
    }
  }

  Context context_;
  const Options& options_;
  gloo::BarrierOptions barrier_{context_};
};

// Where the peers leave their addresses for one another.
struct Rendezvous {
  std::string path = std::filesystem::temp_directory_path() / "ferrule-bench-XXXXXX";

  Rendezvous() { checked(mkdtemp(path.data()) != nullptr ? 0 : -1, "mkdtemp"); }
  ~Rendezvous() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

void run_peer(const Options& options, const std::string& store_path, int rank) {
  gloo::rendezvous::FileStore store(store_path);
  auto device = gloo::transport::tcp::CreateDevice(options.address.c_str());
  const auto context = std::make_shared<gloo::rendezvous::Context>(rank, options.peers);
  context->setTimeout(options.timeout);
  context->connectFullMesh(store, device);
  GlooBackend backend(context, options);
  run_cases(backend, options);
}

void run_peers(const Options& options) {
  if (!options.store_path.empty()) return run_peer(options, options.store_path, options.rank);
  const Rendezvous rendezvous;
  Children children(options);
  children.start_peers([&](int rank) { run_peer(options, rendezvous.path, rank); });
  children.wait();
}

}  // namespace
}  // namespace ferrule::bench

int main(int argc, char** argv) {
  using namespace ferrule::bench;
  return run_program(Program::gloo, argc, argv, run_peers);
}
