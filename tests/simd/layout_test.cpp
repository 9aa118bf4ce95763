// Any length and alignment, in place or not, and nothing touched outside the buffers.
#include "tests/simd/fenced_buffer.h"
#include "tests/simd/support.h"

namespace ferrule::simd::test {
namespace {

using Place = FencedBuffer::Place;
using Call = std::function<void(void* out, const void* left, const void* right, std::size_t count)>;

// The output, the left operand and the right one.
constexpr Place layouts[][3] = {
    {{true, 0}, {true, 0}, {true, 0}},      {{false, 0}, {false, 0}, {false, 0}},
    {{false, 1}, {true, 0}, {false, 7}},    {{false, 8}, {false, 3}, {true, 0}},
    {{true, 13}, {false, 32}, {false, 62}},
};

Bytes first(const Bytes& bytes, std::size_t size) { return {bytes.data(), bytes.data() + size}; }

void check_layouts(DataType type, const Operands& operands, const Bytes& all_expected,
                   const std::vector<std::size_t>& counts, const Call& call) {
  const Bytes all_left = pack(type, operands.left);
  const Bytes all_right = pack(type, operands.right);
  FencedBuffer buffers[3];
  on_every_target([&] {
    for (const std::size_t count : counts) {
      const std::size_t size = count * size_of(type);
      const Bytes before[] = {Bytes(size, 0x5A), first(all_left, size), first(all_right, size)};
      const Bytes expected = first(all_expected, size);
      for (const auto& layout : layouts) {
        for (int out = 0; out < 3; ++out) {
          std::uint8_t* data[3];
          for (int i = 0; i < 3; ++i) data[i] = buffers[i].put(before[i], layout[i]);
          call(data[out], data[1], data[2], count);
          for (int i = 0; i < 3; ++i) {
            ASSERT_TRUE(buffers[i].margins_intact() &&
                        buffers[i].bytes() == (i == out ? expected : before[i]))
                << "buffer " << i << " after writing " << count << " elements to buffer " << out
                << " in layout " << &layout - layouts;
          }
        }
      }
    }
  });
}

// Around one block, and long enough for the output to be aligned and the input prefetched.
std::vector<std::size_t> telling_counts(DataType type) {
  const std::size_t block = 64 / size_of(type);
  return {0, 1, block - 1, block, 3 * block + 1, 66 * block + 3};
}

void check_reduction(const Reduction& reduction, const std::vector<std::size_t>& counts) {
  SCOPED_TRACE(describe(reduction));
  const Operands operands = random_operands(reduction.type, counts.back());
  check_layouts(reduction.type, operands, expected_reduction(reduction, operands), counts,
                [&](void* out, const void* left, const void* right, std::size_t count) {
                  reduce(reduction, out, left, right, count);
                });
}

TEST(SimdLayout, EveryReduction) {
  for (const Reduction& reduction : all_reductions()) {
    // Other peer counts run the same kernels.
    if (reduction.left_peers == 1) check_reduction(reduction, telling_counts(reduction.type));
  }
}

TEST(SimdLayout, EveryShortLength) {
  for (const DataType type :
       {DataType::uint8, DataType::bfloat16, DataType::float32, DataType::float64}) {
    std::vector<std::size_t> counts;
    for (std::size_t count = 0; count * size_of(type) <= 136; ++count) counts.push_back(count);
    check_reduction({type, Op::sum}, counts);
  }
}

TEST(SimdLayout, Scaling) {
  for (const DataType type : float_types) {
    SCOPED_TRACE(name_of(type));
    const std::vector<std::size_t> counts = telling_counts(type);
    const Operands operands = random_operands(type, counts.back());
    check_layouts(type, operands, expected_scaling(type, operands.left, 0.3), counts,
                  [&](void* out, const void* left, const void* /*right*/, std::size_t count) {
                    scale(type, out, left, Factor::of(type, 0.3), count);
                  });
  }
}

TEST(SimdLayout, CopyPastCache) {
  copy_past_cache(nullptr, nullptr, 0);
  FencedBuffer from;
  FencedBuffer to;
  for (const std::size_t size : {0, 1, 4095, 4096, 4097, 4159, 20011}) {
    const Bytes bytes = pack(DataType::uint8, random_operands(DataType::uint8, size).left);
    on_every_target([&] {
      for (std::size_t gap = 0; gap < 64; ++gap) {
        for (const bool at_end : {false, true}) {
          copy_past_cache(to.put(Bytes(size), {at_end, gap}), from.put(bytes, {at_end, 0}), size);
          ASSERT_TRUE(to.margins_intact() && to.bytes() == bytes) << size << " bytes, gap " << gap;
        }
      }
    });
  }
}

}  // namespace
}  // namespace ferrule::simd::test
