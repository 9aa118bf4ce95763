// What is measured: the collectives, their shapes and their bus bandwidths.
#pragma once

#include <ferrule/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ferrule::bench {

enum class Collective : std::uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  broadcast,
  reduce,
  gather,
  scatter,
  all_to_all,
  scan,
  sendrecv,
  barrier,
};

struct Shape {
  std::string_view name;
  bool reduces = false;
  bool rooted = false;
  bool input_per_rank = false;   ///< The input has one part for each rank, not just one.
  bool output_per_rank = false;  ///< Likewise.
  bool has_in_place = true;
};

inline constexpr std::array<Shape, 11> shapes = {{
    {.name = "all_reduce", .reduces = true},
    {.name = "all_gather", .output_per_rank = true},
    {.name = "reduce_scatter", .reduces = true, .input_per_rank = true},
    {.name = "broadcast", .rooted = true},
    {.name = "reduce", .reduces = true, .rooted = true},
    {.name = "gather", .rooted = true, .output_per_rank = true},
    {.name = "scatter", .rooted = true, .input_per_rank = true},
    {.name = "all_to_all", .input_per_rank = true, .output_per_rank = true},
    {.name = "scan", .reduces = true},
    {.name = "sendrecv", .has_in_place = false},
    {.name = "barrier", .has_in_place = false},
}};

constexpr const Shape& shape_of(Collective collective) {
  return shapes[static_cast<std::size_t>(collective)];
}

/// One row of the table.
struct Case {
  Collective collective = Collective::all_reduce;
  int peers = 1;
  DataType type = DataType::float32;
  Op op = Op::sum;
  int root = 0;
  std::size_t count = 0;  ///< Elements in one part.
  Codec codec = Codec::none;

  [[nodiscard]] const Shape& shape() const { return shape_of(collective); }
  [[nodiscard]] int input_parts() const { return shape().input_per_rank ? peers : 1; }
  [[nodiscard]] int output_parts() const { return shape().output_per_rank ? peers : 1; }
  [[nodiscard]] bool split() const { return shape().input_per_rank || shape().output_per_rank; }
  [[nodiscard]] std::size_t input_count() const { return count * input_parts(); }
  [[nodiscard]] std::size_t output_count() const { return count * output_parts(); }
  [[nodiscard]] std::size_t part_bytes() const { return count * size_of(type); }
  [[nodiscard]] std::size_t input_bytes() const { return part_bytes() * input_parts(); }
  [[nodiscard]] std::size_t output_bytes() const { return part_bytes() * output_parts(); }
  /// The size in the sense of nccl-tests: that of the larger of input and output.
  [[nodiscard]] std::size_t bytes() const { return part_bytes() * (split() ? peers : 1); }

  /// Bus bandwidth over algorithm bandwidth.
  [[nodiscard]] double bus_factor() const {
    const double others = static_cast<double>(peers - 1) / peers;
    if (collective == Collective::all_reduce) return 2 * others;
    return split() ? others : 1;
  }
};

/// Each rank's factor for `Op::premul_sum`. They differ, and neither rounds.
constexpr double scale_of(int rank) { return rank % 2 == 0 ? 2 : -1; }

}  // namespace ferrule::bench
