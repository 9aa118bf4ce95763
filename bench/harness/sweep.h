// From the ranges on the command line to the rows of the table.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <vector>

#include "bench/harness/case.h"

namespace ferrule::bench {

struct Sweep {
  Collective collective = Collective::all_reduce;
  std::optional<std::size_t> min_bytes;
  std::optional<std::size_t> max_bytes;
  std::size_t step_bytes = std::size_t{1} << 20;
  int step_factor = 1;
  std::vector<DataType> types = {DataType::float32};
  std::vector<Op> ops = {Op::sum};
  std::optional<int> root = 0;  ///< Empty for every rank in turn.
  Codec codec = Codec::none;
};

constexpr bool is_defined(DataType type, Op op) {
  if (op == Op::bit_and || op == Op::bit_or || op == Op::bit_xor) return !is_floating(type);
  return op != Op::premul_sum || is_floating(type);
}

inline std::vector<std::size_t> sizes_of(const Sweep& sweep) {
  constexpr std::size_t usual = std::size_t{32} << 20;
  constexpr std::size_t max_sizes = 10'000;
  const std::size_t first =
      sweep.min_bytes.value_or(std::min(usual, sweep.max_bytes.value_or(usual)));
  const std::size_t last = sweep.max_bytes.value_or(std::max(usual, first));
  if (first > last) {
    throw std::invalid_argument(fmt::format("--minbytes {} is above --maxbytes {}", first, last));
  }
  std::vector<std::size_t> sizes = {first};
  while (sizes.size() <= max_sizes) {
    const std::size_t size = sizes.back();
    if (size == last || size > last / sweep.step_factor) return sizes;
    const std::size_t next = sweep.step_factor > 1
                                 ? std::max<std::size_t>(size * sweep.step_factor, 1)
                                 : size + sweep.step_bytes;
    if (next > last) return sizes;
    sizes.push_back(next);
  }
  throw std::invalid_argument(
      fmt::format("--stepbytes {} gives more than {} sizes", sweep.step_bytes, max_sizes));
}

inline std::vector<Case> cases_of(const Sweep& sweep, int peers) {
  if (sweep.root >= peers) {
    throw std::invalid_argument(
        fmt::format("--root {} is not a rank among {} peers", *sweep.root, peers));
  }
  Case next{.collective = sweep.collective, .peers = peers, .codec = sweep.codec};
  if (sweep.collective == Collective::barrier) return {next};

  const std::vector<std::size_t> sizes = sizes_of(sweep);
  const int last_root = sweep.root.value_or(next.shape().rooted ? peers - 1 : 0);
  std::vector<Case> cases;
  for (const DataType type : sweep.types) {
    for (const Op op : next.shape().reduces ? sweep.ops : std::vector{Op::sum}) {
      if (!is_defined(type, op)) continue;
      if (sweep.codec != Codec::none && op != Op::sum && op != Op::avg) {
        throw std::invalid_argument("--quantize measures only sum and avg");
      }
      next.type = type;
      next.op = op;
      for (next.root = sweep.root.value_or(0); next.root <= last_root; ++next.root) {
        for (const std::size_t bytes : sizes) {
          next.count = bytes / size_of(type) / (next.split() ? peers : 1);
          cases.push_back(next);
        }
      }
    }
  }
  if (cases.empty()) {
    throw std::invalid_argument(fmt::format("{} is not defined on {}", name_of(sweep.ops.front()),
                                            name_of(sweep.types.front())));
  }
  return cases;
}

}  // namespace ferrule::bench
