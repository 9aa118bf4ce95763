#include "simd/reduce.h"

#include <cassert>
#include <cstring>

#include "simd/float_mode.h"
#include "simd/kernels.h"

namespace ferrule::simd {
namespace {

// Below this the fence costs more than the few cache lines that streaming would spare.
constexpr std::size_t min_stream_bytes = 4096;

// Below this an extra partial block costs more than the stores that straddle cache lines.
constexpr std::size_t min_align_bytes = 4096;

std::size_t bytes_to_next_block(const void* address) {
  return -reinterpret_cast<std::uintptr_t>(address) % block_bytes;
}

std::size_t whole_blocks(std::size_t bytes) { return bytes - bytes % block_bytes; }

// A padded copy goes through the same instructions as the rest, so an element's result cannot
// depend on where it lies in the buffer.
void run_partial_block(Kernel kernel, Scalars scalars, std::byte* out, const std::byte* left,
                       const std::byte* right, std::size_t bytes) {
  alignas(block_bytes) std::byte padded_left[block_bytes] = {};
  alignas(block_bytes) std::byte padded_right[block_bytes] = {};
  std::memcpy(padded_left, left, bytes);
  std::memcpy(padded_right, right, bytes);
  kernel(scalars, padded_left, padded_left, padded_right, block_bytes);
  std::memcpy(out, padded_left, bytes);
}

void run(Kernel kernel, Scalars scalars, DataType type, std::byte* out, const std::byte* left,
         const std::byte* right, std::size_t count) {
  assert(kernel != nullptr);
  const StandardFloatMode mode;
  const std::size_t bytes = count * size_of(type);
  const bool align = bytes >= min_align_bytes && bytes_to_next_block(out) % size_of(type) == 0;
  const std::size_t head = align ? bytes_to_next_block(out) : 0;
  const std::size_t tail = head + whole_blocks(bytes - head);

  if (head > 0) run_partial_block(kernel, scalars, out, left, right, head);
  if (tail > head) kernel(scalars, out + head, left + head, right + head, tail - head);
  if (bytes > tail) {
    run_partial_block(kernel, scalars, out + tail, left + tail, right + tail, bytes - tail);
  }
}

}  // namespace

void reduce(const Reduction& reduction, void* out, const void* left, const void* right,
            std::size_t count) {
  run(reduce_kernel(reduction),
      {.left_peers = reduction.left_peers, .right_peers = reduction.right_peers}, reduction.type,
      static_cast<std::byte*>(out), static_cast<const std::byte*>(left),
      static_cast<const std::byte*>(right), count);
}

void scale(DataType type, void* out, const void* in, Factor factor, std::size_t count) {
  const auto* source = static_cast<const std::byte*>(in);
  run(scale_kernel(type), {.factor = factor}, type, static_cast<std::byte*>(out), source, source,
      count);
}

void copy_past_cache(void* out, const void* in, std::size_t bytes) {
  if (bytes < min_stream_bytes) {
    // An empty buffer may be null, which memcpy does not allow.
    if (bytes > 0) std::memcpy(out, in, bytes);
    return;
  }
  auto* target = static_cast<std::byte*>(out);
  const auto* source = static_cast<const std::byte*>(in);
  const std::size_t head = bytes_to_next_block(out);
  const std::size_t tail = head + whole_blocks(bytes - head);
  std::memcpy(target, source, head);
  stream_blocks(target + head, source + head, tail - head);
  std::memcpy(target + tail, source + tail, bytes - tail);
}

}  // namespace ferrule::simd
