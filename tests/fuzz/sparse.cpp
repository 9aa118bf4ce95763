// The sparse decoder on any bytes, and the encoder on any values. Every buffer has its exact size.
#include "simd/sparse.h"

#include <cmath>
#include <cstring>

#include "engine/base/diagnostics.h"
#include "simd/sparse_codec.h"
#include "tests/fuzz/input.h"

namespace {

using namespace ferrule::simd;

std::byte* raw(std::vector<float>& values) { return reinterpret_cast<std::byte*>(values.data()); }

std::size_t count_decoded(Sparsity sparsity, std::span<const std::byte> wire, std::size_t count) {
  std::vector<float> values(count);
  transcode({.left = {wire.data(), Form::wire}, .out = raw(values)}, sparsity, count);
  return count - std::count(values.begin(), values.end(), 0.0F);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ferrule::fuzz::Input input(data, size);
  const Sparsity sparsity{static_cast<std::uint32_t>(1 + input.number() % chunk_values),
                          2U << input.below(3)};
  const std::size_t count = 1 + input.below(chunk_values);
  const std::size_t most = sparsity.kept_of(count);

  std::vector<float> values(count);
  for (std::size_t left = input.below(16); left > 0; --left) {
    const std::size_t index = input.below(count);
    values[index] = std::bit_cast<float>(static_cast<std::uint32_t>(input.raw(4)));
  }
  std::vector<float> residual(count);
  std::vector<std::byte> wire(sparsity.bytes_of(count));
  transcode(
      {.left = {raw(values)}, .out = wire.data(), .form = Form::wire, .residual = raw(residual)},
      sparsity, count);
  FERRULE_ASSERT(has_valid_indices(sparsity, wire.data(), count));
  for (const float lost : residual) FERRULE_ASSERT(std::isfinite(lost));

  while (!input.empty()) {
    const std::size_t at = input.below(wire.size());
    const auto bytes = input.bytes(std::min(1 + input.below(32), wire.size() - at));
    std::copy(bytes.begin(), bytes.end(), &wire[at]);
    std::ignore = has_valid_indices(sparsity, wire.data(), count);
    FERRULE_ASSERT(count_decoded(sparsity, wire, count) <= most);
  }
  return 0;
}
