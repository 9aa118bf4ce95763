#include "tests/simulator/publishing_roles.h"

#include <algorithm>
#include <cstring>

namespace ferrule::simulator {
namespace {

void fill_at_random(Random& random, std::span<char> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(std::uint64_t)) {
    const std::uint64_t word = random.next();
    std::memcpy(&bytes[at], &word, std::min(sizeof(word), bytes.size() - at));
  }
}

}  // namespace

void Model::add_tensor(Random& random, std::size_t bytes) {
  const DataType type =
      random.one_of({DataType::uint8, DataType::float16, DataType::float32, DataType::float64});
  fields.push_back({fmt::format("t{:03}", fields.size()), bytes / size_of(type), type});
  fill_at_random(random, tensors.emplace_back(fields.back().bytes(), '\0'));
}

void Model::change(Random& random, std::optional<std::size_t> values) {
  if (!values) {
    for (std::string& tensor : tensors) fill_at_random(random, tensor);
  }
  for (std::size_t left = values.value_or(0); left > 0; --left) {
    const std::size_t index = random.below(fields.size());
    if (fields[index].count == 0) continue;
    const std::size_t width = size_of(fields[index].type);
    fill_at_random(random, {&tensors[index][width * random.below(fields[index].count)], width});
  }
}

std::size_t Model::size() const {
  std::size_t bytes = 0;
  for (const std::string& tensor : tensors) bytes += tensor.size();
  return bytes;
}

publishing::SnapshotPtr Model::snapshot(std::size_t shard, std::size_t shards,
                                        const publishing::Snapshot* previous) const {
  std::vector<publishing::Field> parts = fields;
  for (publishing::Field& part : parts) {
    part.count = part.count * (shard + 1) / shards - part.count * shard / shards;
  }
  const auto layout = publishing::Layout::create(std::move(parts), model_chunk_bytes).value();
  std::vector<publishing::BlockPtr> blocks;
  for (const auto& [field, offset, size] : layout->chunks) {
    const std::size_t width = size_of(fields[field].type);
    const std::size_t start = fields[field].count * shard / shards * width + offset;
    const bool has_base = previous != nullptr && blocks.size() < previous->blocks.size();
    blocks.push_back(publishing::Block::after(
        has_base ? previous->blocks[blocks.size()] : nullptr,
        std::as_bytes(std::span(tensors[field])).subspan(start, size), width));
  }
  return publishing::Snapshot::of(layout, std::move(blocks));
}

void PublisherProcess::publish(const Model& model, std::uint64_t revision) {
  newest = model.snapshot(shard_, shards_, newest.get());
  world_.trace(name, "publishes revision {} as {:04x}", revision, newest->manifest.root >> 48);
  publication.add(newest, revision, (world_.now().time_since_epoch() + clock_offset) / 1us);
  follow_up();
}

}  // namespace ferrule::simulator
