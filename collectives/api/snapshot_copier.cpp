#include "collectives/api/snapshot_copier.h"

#include <algorithm>

#include "collectives/api/stream_order.h"
#include "collectives/api/tensor_checks.h"
#include "collectives/calls/request.h"
#include "engine/base/diagnostics.h"

namespace ferrule::publishing {
namespace {

Chunk part_of(const Tensor& tensor, std::size_t offset, std::size_t size) {
  return {bytes_of(tensor.data).subspan(offset, size), 0, tensor.data.memory == MemoryKind::device};
}

}  // namespace

std::vector<Field> fields_of(const Tensors& tensors) {
  std::vector<Field> fields;
  fields.reserve(tensors.list.size());
  for (const Tensor& each : tensors.list) {
    fields.push_back({each.name, each.data.count, each.data.type});
  }
  return fields;
}

Result<void> SnapshotCopier::run(const Tensors& tensors, CudaStream stream, const Copies& copies) {
  if (auto unlent = check_not_lent(tensors); !unlent) return unlent;
  const auto placement = placement_of(tensors);
  if (!placement) return placement.error();
  std::shared_ptr<cuda::Lease> lease;
  if (const auto device = placement->device()) {
    detail::close_open_calls();
    auto taken = cuda::Lease::take(copier_, {device->context, stream});
    if (!taken) return taken.error();
    lease = std::move(*taken);
    if (auto ready = lease->await_ready(never, stop_); !ready) return ready;
  }
  const ChunkAccess access(lease.get());
  try {
    copies(access);
  } catch (const std::bad_alloc&) {
    std::ignore = access.finish();
    return out_of_memory(ErrorCode::system);
  }
  return access.finish();
}

Result<void> SnapshotCopier::read(const Tensors& tensors, CudaStream stream,
                                  const std::function<std::byte*()>& place) {
  return run(tensors, stream, [&](const ChunkAccess& access) {
    std::byte* target = place();
    for (const Tensor& tensor : tensors.list) {
      const std::size_t size = bytes_of(tensor.data).size();
      if (size > 0) access.read(part_of(tensor, 0, size), std::exchange(target, target + size));
    }
  });
}

Result<std::vector<BlockPtr>> SnapshotCopier::read(const Tensors& tensors, CudaStream stream,
                                                   const Layout& layout) {
  std::vector<Bytes> copies;
  const auto done = run(tensors, stream, [&](const ChunkAccess& access) {
    for (const auto& [field, offset, size] : layout.chunks) {
      access.read(part_of(tensors.list[field], offset, size),
                  copies.emplace_back(allocate_bytes(size))->data());
    }
  });
  if (!done) return done.error();
  std::vector<BlockPtr> blocks;
  blocks.reserve(copies.size());
  for (Bytes& copy : copies) blocks.push_back(Block::of(std::move(copy)));
  return blocks;
}

Result<void> SnapshotCopier::write(Tensors& tensors, CudaStream stream,
                                   std::span<const SnapshotPtr> shards) {
  const std::vector<Tensor>& list = tensors.list;
  std::vector<std::size_t> filled(list.size());
  auto done = run(tensors, stream, [&](const ChunkAccess& access) {
    tensors.valid = false;
    for (const SnapshotPtr& shard : shards) {
      const Layout& layout = *shard->manifest.layout;
      for (std::size_t index = 0; index < layout.chunks.size(); ++index) {
        const auto& [field, offset, size] = layout.chunks[index];
        const std::string& name = layout.fields[field].name;
        const auto tensor = std::ranges::lower_bound(list, name, {}, &Tensor::name);
        if (tensor == list.end() || tensor->name != name) continue;
        std::size_t& end = filled[tensor - list.begin()];
        FERRULE_ASSERT(end + size <= bytes_of(tensor->data).size());
        access.write(part_of(*tensor, end, size), shard->blocks[index]->bytes->data());
        end += size;
      }
    }
  });
  if (done) tensors.valid = true;
  return done;
}

}  // namespace ferrule::publishing
