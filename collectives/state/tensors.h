// The tensors of a shared state in the order of their names, cut into chunks.
#pragma once

#include <ferrule/state.h>

#include <span>
#include <string>
#include <vector>

#include "engine/base/memory.h"
#include "simd/hash.h"

namespace ferrule {

using simd::Hash;

/// What is hashed, and moved if it differs.
inline constexpr std::size_t max_chunk_bytes = mib;
inline constexpr std::size_t max_layout_bytes = 256 * mib;

struct Chunk {
  std::span<std::byte> bytes;
  std::size_t tensor;
  bool on_device = false;
};

class detail::Tensors {
 public:
  static Result<std::unique_ptr<Tensors>> create(std::vector<Tensor> list,
                                                 std::size_t chunk_bytes = max_chunk_bytes);

  std::vector<Tensor> list;
  /// Those of the tensors that may differ come last.
  std::vector<Chunk> chunks;
  std::size_t shared_chunks = 0;
  std::size_t chunk_bytes = 0;
  /// A line for each tensor, with its name, count and type.
  std::string layout;
  std::uint64_t layout_digest = 0;

  std::uint64_t revision = 0;
  bool valid = true;
};

using detail::Tensors;

/// The first tensor in which two layouts differ, and how. The owners are named as given.
std::string describe_difference(std::string_view layout, std::string_view owner,
                                std::string_view other_layout, std::string_view other_owner);

}  // namespace ferrule
