// The kernels beside memcpy, on one core.
//
// Each iteration times the kernel and then a memcpy of as many bytes as the kernel writes, so a
// busy machine slows both alike. The counters, with 1 GB = 10^9 bytes:
//
//   GB/s           bytes of output per second
//   memcpy_GB/s    bytes that memcpy copies per second
//   output_ratio   GB/s over memcpy_GB/s
//   traffic_ratio  the same for bytes read plus bytes written. A reduction moves three for each
//                  byte of output and memcpy two, so there it is 1.5 times output_ratio.
//
// Neither side is credited with the read that a CPU may make before it overwrites a cache line.
// That counts against a reduction out of place, since a large memcpy avoids the read.
#include <benchmark/benchmark.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <string>
#include <vector>

#include "simd/reduce.h"
#include "simd/sparse.h"

namespace {

using ferrule::DataType;
using ferrule::Op;
namespace simd = ferrule::simd;

constexpr std::int64_t slice_bytes = 256 << 10;   // Three of these fit a 1 MiB L2 cache.
constexpr std::int64_t memory_bytes = 512 << 20;  // More than a last-level cache holds.

using Bytes = std::unique_ptr<std::uint8_t[], decltype(&std::free)>;

// Bytes from 0x30 to 0x3F make normal numbers of modest size in every floating type.
Bytes make_operand(std::size_t bytes) {
  constexpr std::size_t page_bytes = 4096;
  Bytes data(static_cast<std::uint8_t*>(std::aligned_alloc(page_bytes, bytes)), &std::free);
  if (!data) throw std::bad_alloc();
  std::minstd_rand random(1);
  for (std::size_t i = 0; i < page_bytes; ++i) data[i] = 0x30 + random() % 16;
  for (std::size_t at = page_bytes; at < bytes; at += page_bytes) {
    std::memcpy(&data[at], &data[0], page_bytes);
  }
  return data;
}

// Work that fits the cache runs once unmeasured, to bring its own buffers back in, and then often
// enough to dwarf the clock's overhead.
template <class Work>
double seconds_per_call(std::size_t bytes, Work work) {
  const bool cached = bytes < memory_bytes;
  const int calls = cached ? 64 : 1;
  if (cached) work();
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) {
    work();
    benchmark::ClobberMemory();
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}

template <class Kernel>
void compare_with_memcpy(benchmark::State& state, int bytes_moved_per_output_byte, Kernel kernel) {
  const auto bytes = static_cast<std::size_t>(state.range(0));
  const Bytes out = make_operand(bytes);
  const Bytes left = make_operand(bytes);
  const Bytes right = make_operand(bytes);
  double kernel_seconds = 0;
  double memcpy_seconds = 0;
  while (state.KeepRunning()) {
    const double seconds =
        seconds_per_call(bytes, [&] { kernel(out.get(), left.get(), right.get(), bytes); });
    kernel_seconds += seconds;
    state.SetIterationTime(seconds);
    // This also resets what an in-place kernel has accumulated.
    memcpy_seconds += seconds_per_call(bytes, [&] { std::memcpy(out.get(), left.get(), bytes); });
  }
  const double gigabytes = static_cast<double>(state.iterations() * state.range(0)) / 1e9;
  const double ratio = memcpy_seconds / kernel_seconds;
  state.counters["GB/s"] = gigabytes / kernel_seconds;
  state.counters["memcpy_GB/s"] = gigabytes / memcpy_seconds;
  state.counters["output_ratio"] = ratio;
  state.counters["traffic_ratio"] = ratio * bytes_moved_per_output_byte / 2;
}

void in_place(benchmark::State& state, DataType type, Op op) {
  compare_with_memcpy(state, 3, [=](void* out, void* /*left*/, void* right, std::size_t bytes) {
    simd::reduce({.type = type, .op = op}, out, out, right, bytes / size_of(type));
  });
}

void out_of_place(benchmark::State& state, DataType type, Op op) {
  compare_with_memcpy(state, 3, [=](void* out, void* left, void* right, std::size_t bytes) {
    simd::reduce({.type = type, .op = op}, out, left, right, bytes / size_of(type));
  });
}

void copy_past_cache(benchmark::State& state) {
  compare_with_memcpy(state, 2, [](void* out, void* left, void* /*right*/, std::size_t bytes) {
    simd::copy_past_cache(out, left, bytes);
  });
}

/// Normal numbers with error feedback, as DiLoCo has them. The rate is that of the input.
void sparse_encode(benchmark::State& state, double top_k, int value_bits) {
  const std::size_t count = state.range(0) / sizeof(float);
  const auto sparsity = simd::Sparsity::of(top_k, value_bits);
  std::vector<float> values(count);
  std::vector<float> residual(count);
  std::vector<std::byte> wire(sparsity.bytes_of(count));
  std::minstd_rand random(1);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  const simd::Transcoding work{.left = {reinterpret_cast<const std::byte*>(values.data())},
                               .out = wire.data(),
                               .form = simd::Form::wire,
                               .residual = reinterpret_cast<std::byte*>(residual.data())};
  double total_seconds = 0;
  while (state.KeepRunning()) {
    const double seconds =
        seconds_per_call(state.range(0), [&] { simd::transcode(work, sparsity, count); });
    total_seconds += seconds;
    state.SetIterationTime(seconds);
  }
  state.counters["GB/s"] =
      static_cast<double>(state.iterations() * state.range(0)) / 1e9 / total_seconds;
}

void one_element(benchmark::State& state) {
  const float left = 1;
  const float right = 2;
  float out = 0;
  while (state.KeepRunning()) {
    simd::reduce({.type = DataType::float32, .op = Op::sum}, &out, &left, &right, 1);
    benchmark::DoNotOptimize(out);
  }
}

template <class... Arguments>
void add(const std::string& name, std::int64_t bytes, Arguments... arguments) {
  const bool cached = bytes < memory_bytes;
  benchmark::RegisterBenchmark(((cached ? "cache/" : "memory/") + name).c_str(), arguments...)
      ->Arg(bytes)
      ->Iterations(cached ? 200 : 8)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

std::string label(DataType type, Op op) {
  return std::string(name_of(op)) + "/" + std::string(name_of(type));
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;

  for (const std::int64_t bytes : {memory_bytes, slice_bytes, 2 * slice_bytes}) {
    for (const DataType type : {DataType::float32, DataType::bfloat16, DataType::float16,
                                DataType::float8_e4m3, DataType::float8_e5m2}) {
      add(label(type, Op::sum) + "/in_place", bytes, in_place, type, Op::sum);
      add(label(type, Op::sum) + "/out_of_place", bytes, out_of_place, type, Op::sum);
    }
    add("copy_past_cache", bytes, copy_past_cache);
  }
  for (const Op op : {Op::avg, Op::max}) {
    for (const DataType type :
         {DataType::float32, DataType::bfloat16, DataType::float16, DataType::float8_e4m3,
          DataType::float8_e5m2, DataType::int8, DataType::int32, DataType::int64}) {
      add(label(type, op) + "/out_of_place", slice_bytes, out_of_place, type, op);
    }
  }
  add("sparse_encode/0.03/2_bits", memory_bytes, sparse_encode, 0.03, 2);
  add("sparse_encode/0.1/8_bits", memory_bytes, sparse_encode, 0.1, 8);
  benchmark::RegisterBenchmark("latency/sum/float32/one_element", one_element);

  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
