// Inputs for the kernel tests, and a way to run a check on every Highway target.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "simd/reduce.h"
#include "tests/simd/reference.h"

namespace ferrule::simd::test {

using reference::Bits;
using Values = std::vector<Bits>;
using Bytes = std::vector<std::uint8_t>;

inline constexpr DataType float_types[] = {DataType::float16,     DataType::bfloat16,
                                           DataType::float32,     DataType::float64,
                                           DataType::float8_e4m3, DataType::float8_e5m2};

std::byte* raw(auto& values) { return reinterpret_cast<std::byte*>(values.data()); }

/// Calls `check` once for each target that is compiled in and that this CPU can run.
void on_every_target(const std::function<void()>& check);

/// Every supported type and operator, `avg` with several peer counts.
std::vector<Reduction> all_reductions();
std::string describe(const Reduction& reduction);

struct Operands {
  Values left;
  Values right;
};

/// Random pairs, half of them close in magnitude, so that sums round and cancel.
Operands random_operands(DataType type, std::size_t count);

/// Random pairs, then all pairs of the type's edge cases.
Operands hard_operands(DataType type);

Bytes pack(DataType type, const Values& values);
Bytes expected_reduction(const Reduction& reduction, const Operands& operands);
Bytes expected_scaling(DataType type, Values values, double factor);

/// What the kernels make of the same inputs, in place.
Bytes reduced(const Reduction& reduction, Bytes left, const Bytes& right);
Bytes scaled(DataType type, Bytes in, double factor);

/// On failure, names the first element that differs.
testing::AssertionResult same_elements(DataType type, const Bytes& actual, const Bytes& expected);

}  // namespace ferrule::simd::test
