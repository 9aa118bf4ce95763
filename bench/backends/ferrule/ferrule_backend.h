// Ferrule behind the benchmark's interface, through its public API.
#pragma once

#include <ferrule/ferrule.h>

#include <functional>

#include "bench/harness/backend.h"
#include "bench/harness/children.h"
#include "bench/harness/options.h"

namespace ferrule::bench {

/// Where the memory of a call is, and how a call on a device relates to the stream.
struct Location {
  MemoryKind memory = MemoryKind::host;
  CudaStream stream = nullptr;
  bool stream_ordered = false;
};

class FerruleBackend final : public Backend {
 public:
  /// Collective if the options ask to optimise the ring.
  FerruleBackend(Communicator& communicator, const Options& options);

  [[nodiscard]] bool supports(const Case&, bool) const override { return true; }
  Operation prepare(const Call& call) override;
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override;
  void barrier() override;
  void maximum(std::span<double> values) override;
  std::optional<History> history() override;

  /// One operation of any collective.
  Result<Report> run(const Call& call, const Location& location = {});

 private:
  Result<Report> dispatch(const Call& call, MemoryKind memory);

  Communicator& communicator_;
  bool shared_buffers_;
  CallOptions call_options_;
  std::optional<History::Optimization> optimization_;
  std::uint32_t attempts_ = 0;
};

/// Waits at `join.master` until `Options::peers` peers are there.
Communicator join_group(const Options& options, JoinOptions join);

/// Starts a master on a free loopback port, and the peers. Each is named after its first rank.
void start_local_group(Children& children, const Options& options,
                       const std::function<void(Communicator&)>& body);

/// Joins at the options' master as one peer, or else starts a local group and waits for its end.
void run_peers(const Options& options, const std::function<void(Communicator&)>& body);

}  // namespace ferrule::bench
