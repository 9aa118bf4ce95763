// Copies between a user's tensors, on the host or on a device, and the memory of snapshots.
#pragma once

#include <stop_token>

#include "collectives/publishing/snapshot.h"
#include "collectives/state/chunk_access.h"
#include "cuda/copier.h"

namespace ferrule::publishing {

std::vector<Field> fields_of(const Tensors& tensors);

/// One thread at a time uses it. Each call has ended all its copies when it returns.
class SnapshotCopier {
 public:
  /// A request to stop ends the wait for a stream.
  explicit SnapshotCopier(std::stop_token stop) : stop_(std::move(stop)) {}

  /// Lays the tensors end to end. It asks for the place only once they have passed all checks.
  Result<void> read(const Tensors& tensors, CudaStream stream,
                    const std::function<std::byte*()>& place);
  /// The blocks of `layout`, which is that of the tensors.
  Result<std::vector<BlockPtr>> read(const Tensors& tensors, CudaStream stream,
                                     const Layout& layout);
  /// Fills each tensor with the shards' parts of that name, which must add up to it. The tensors
  /// are not valid if it fails half way.
  Result<void> write(Tensors& tensors, CudaStream stream, std::span<const SnapshotPtr> shards);

 private:
  using Copies = std::function<void(const ChunkAccess&)>;

  Result<void> run(const Tensors& tensors, CudaStream stream, const Copies& copies);

  std::stop_token stop_;
  cuda::Copier copier_{0, [](const Error&) {}};
};

}  // namespace ferrule::publishing
