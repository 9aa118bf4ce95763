#include "collectives/publishing/manifest.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "collectives/state/tensors.h"
#include "engine/base/diagnostics.h"
#include "engine/base/limits.h"

namespace ferrule::publishing {
namespace {

// The protobuf fields of a manifest. The three of a tensor follow one another, with its name first.
enum Tag : std::uint8_t { chunk_bytes_tag = 1, name_tag, count_tag, type_tag, hashes_tag };
/// The most that a field's tags and numbers take beside its name.
constexpr std::size_t field_overhead = 20;

Error malformed() { return {ErrorCode::protocol, "a manifest is malformed"}; }

Result<Manifest> parse(std::span<const std::byte> bytes) {
  using protozero::pbf_wire_type;
  using protozero::tag_and_type;
  std::vector<Field> fields;
  std::size_t chunk_bytes = 0;
  protozero::data_view hashes;
  protozero::pbf_reader reader(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  while (reader.next()) {
    const std::uint32_t found = reader.tag_and_type();
    if (found == tag_and_type(chunk_bytes_tag, pbf_wire_type::varint)) {
      chunk_bytes = reader.get_uint64();
    } else if (found == tag_and_type(hashes_tag, pbf_wire_type::length_delimited)) {
      hashes = reader.get_view();
    } else if (found == tag_and_type(name_tag, pbf_wire_type::length_delimited)) {
      if (fields.size() == max_chunks) return malformed();
      fields.push_back({reader.get_string()});
      if (printable(fields.back().name) != fields.back().name) return malformed();
    } else if (found == tag_and_type(count_tag, pbf_wire_type::varint) && !fields.empty()) {
      fields.back().count = reader.get_uint64();
    } else if (found == tag_and_type(type_tag, pbf_wire_type::varint) && !fields.empty()) {
      const std::uint64_t type = reader.get_uint64();
      if (type > static_cast<std::uint64_t>(last_data_type)) return malformed();
      fields.back().type = static_cast<DataType>(type);
    } else {
      return malformed();
    }
  }
  if (!std::has_single_bit(chunk_bytes) || chunk_bytes < 8 || chunk_bytes > usual_chunk_bytes) {
    return malformed();
  }
  auto layout = Layout::create(std::move(fields), chunk_bytes);
  if (!layout || (*layout)->chunks.size() * sizeof(Hash) != hashes.size()) return malformed();
  Manifest manifest{*layout, std::vector<Hash>((*layout)->chunks.size()), nullptr};
  std::copy_n(hashes.data(), hashes.size(), reinterpret_cast<char*>(manifest.hashes.data()));
  return manifest;
}

/// In the form that `describe_difference` takes. Parts of different types stay apart.
std::string describe(std::span<const Layout* const> shards) {
  std::map<std::pair<std::string_view, DataType>, std::uint64_t> counts;
  for (const Layout* shard : shards) {
    for (const Field& field : shard->fields) counts[{field.name, field.type}] += field.count;
  }
  std::string text;
  for (const auto& [key, count] : counts) {
    text += fmt::format("{}\t{} x {}\n", key.first, count, name_of(key.second));
  }
  return text;
}

}  // namespace

Result<LayoutPtr> Layout::create(std::vector<Field> fields, std::size_t chunk_bytes) {
  std::size_t chunks = 0;
  std::size_t encoded_bytes = field_overhead;
  for (const Field& field : fields) {
    const std::size_t per_chunk = chunk_bytes / size_of(field.type);
    const std::size_t own = field.count / per_chunk + (field.count % per_chunk != 0 ? 1 : 0);
    chunks += std::min(own, max_chunks + 1);
    encoded_bytes += field.name.size() + field_overhead;
  }
  if (std::max(chunks, fields.size()) > max_chunks ||
      encoded_bytes + chunks * sizeof(Hash) > max_payload_bytes) {
    return invalid(
        "the state has more than {} chunks of {} KiB, or its names and hashes take more "
        "than {} MiB",
        max_chunks, chunk_bytes / kib, max_payload_bytes / mib);
  }
  Layout layout{std::move(fields), chunk_bytes};
  layout.chunks.reserve(chunks);
  for (std::size_t index = 0; index < layout.fields.size(); ++index) {
    const std::size_t size = layout.fields[index].bytes();
    for (std::size_t offset = 0; offset < size; offset += chunk_bytes) {
      layout.chunks.push_back({index, offset, std::min(chunk_bytes, size - offset)});
    }
  }
  return std::make_shared<const Layout>(std::move(layout));
}

Root root_of(std::span<const std::byte> encoded_manifest) {
  return simd::hash_of(encoded_manifest).low | 1;
}

Manifest Manifest::create(LayoutPtr layout, std::vector<Hash> hashes) {
  std::string text;
  protozero::pbf_writer writer(text);
  writer.add_uint64(chunk_bytes_tag, layout->chunk_bytes);
  for (const Field& field : layout->fields) {
    writer.add_string(name_tag, field.name);
    writer.add_uint64(count_tag, field.count);
    writer.add_uint64(type_tag, static_cast<std::uint64_t>(field.type));
  }
  if (!hashes.empty()) {
    writer.add_bytes(hashes_tag, reinterpret_cast<const char*>(hashes.data()),
                     hashes.size() * sizeof(Hash));
  }
  Bytes encoded = copy_of(std::as_bytes(std::span(text)));
  const Root root = root_of(encoded->bytes());
  return {std::move(layout), std::move(hashes), std::move(encoded), root};
}

Result<Manifest> Manifest::decode(Bytes encoded, Root root) try {
  if (root_of(encoded->bytes()) != root) return malformed();
  auto manifest = parse(encoded->bytes());
  if (!manifest) return manifest;
  manifest->encoded = std::move(encoded);
  manifest->root = root;
  return manifest;
} catch (const protozero::exception&) {
  return malformed();
}

Result<void> check_fit(std::span<const LayoutPtr> shards, const Layout& own) {
  std::vector<const Layout*> parts;
  parts.reserve(shards.size());
  for (const LayoutPtr& shard : shards) parts.push_back(shard.get());
  const Layout* whole = &own;
  const std::string ours = describe({&whole, 1});
  const std::string theirs = describe(parts);
  if (ours == theirs) return {};
  return Error{ErrorCode::mismatch,
               describe_difference(ours, "this subscriber", theirs, "the publisher")};
}

}  // namespace ferrule::publishing
