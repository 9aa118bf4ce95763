// Integers take any bits, and wrap. Floating-point inputs are -1, 0, 1 or 2, so that every partial
// result of four ranks is exact even with two bits of fraction, and the order does not matter.
#include "values.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

struct Format {
  size_t bytes;
  bool is_signed;
  int exponent_bits;  // Integers have none.
};

static const struct Format formats[ncclNumTypes] = {
    [ncclInt8] = {1, true, 0},       [ncclUint8] = {1, false, 0},
    [ncclInt32] = {4, true, 0},      [ncclUint32] = {4, false, 0},
    [ncclInt64] = {8, true, 0},      [ncclUint64] = {8, false, 0},
    [ncclFloat16] = {2, true, 5},    [ncclFloat32] = {4, true, 8},
    [ncclFloat64] = {8, true, 11},   [ncclBfloat16] = {2, true, 8},
    [ncclFloat8e4m3] = {1, true, 4}, [ncclFloat8e5m2] = {1, true, 5}};

size_t size_of(ncclDataType_t type) { return formats[type].bytes; }

static int fraction_bits(struct Format format) {
  return 8 * (int)format.bytes - 1 - format.exponent_bits;
}

static int bias(struct Format format) { return (1 << (format.exponent_bits - 1)) - 1; }

/// Only for 0, and for 1 and 2 with either sign.
static uint64_t encode(struct Format format, int value) {
  if (value == 0) return 0;
  const uint64_t exponent = bias(format) + (value == 2 || value == -2);
  return (uint64_t)(value < 0) << (8 * format.bytes - 1) | exponent << fraction_bits(format);
}

static double decode(struct Format format, uint64_t bits) {
  const int width = fraction_bits(format);
  const double fraction = ldexp((double)(bits & ((UINT64_C(1) << width) - 1)), -width);
  const int exponent = (int)(bits >> width) & ((1 << format.exponent_bits) - 1);
  const double size = exponent == 0 ? ldexp(fraction, 1 - bias(format))
                                    : ldexp(1 + fraction, exponent - bias(format));
  return bits >> (8 * format.bytes - 1) ? -size : size;
}

/// Cuts it to the type's width, and extends it again as the type would be.
static uint64_t wrap(struct Format format, uint64_t value) {
  const int spare = 64 - 8 * (int)format.bytes;
  return format.is_signed ? (uint64_t)((int64_t)(value << spare) >> spare)
                          : value << spare >> spare;
}

static uint64_t draw(int rank, size_t index, unsigned seed) {
  uint64_t bits = (index * max_ranks + rank + ((uint64_t)seed << 32)) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
  return bits ^ bits >> 32;
}

static int small_input(int rank, size_t index, unsigned seed) {
  return (int)(draw(rank, index, seed) % 4) - 1;
}

static int small_scalar(int rank) { return rank % 2 == 0 ? 2 : -2; }

static uint64_t whole_scalar(int rank) { return 3 + 2 * rank; }

void write_input(void* place, ncclDataType_t type, int rank, size_t index, unsigned seed) {
  const struct Format format = formats[type];
  const uint64_t bits = format.exponent_bits > 0 ? encode(format, small_input(rank, index, seed))
                                                 : draw(rank, index, seed);
  memcpy(place, &bits, format.bytes);
}

void write_scalar(void* place, ncclDataType_t type, int rank) {
  const struct Format format = formats[type];
  const uint64_t bits =
      format.exponent_bits > 0 ? encode(format, small_scalar(rank)) : whole_scalar(rank);
  memcpy(place, &bits, format.bytes);
}

static uint64_t reduce_integers(struct Format format, int op, int ranks, size_t index,
                                unsigned seed) {
  uint64_t result = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    uint64_t value = wrap(format, draw(rank, index, seed));
    if (op >= host_premul) value *= whole_scalar(rank);
    const bool is_less = format.is_signed ? (int64_t)value < (int64_t)result : value < result;
    if (op == ncclMin || op == ncclMax) {
      if (rank == 0 || is_less == (op == ncclMin)) result = value;
    } else {
      result = wrap(format, op == ncclProd && rank > 0 ? result * value : result + value);
    }
  }
  if (op != ncclAvg) return result;
  return format.is_signed ? (uint64_t)((int64_t)result / ranks) : result / ranks;
}

static double reduce_floats(int op, int ranks, size_t index, unsigned seed) {
  double result = op == ncclProd ? 1 : op == ncclMin ? INFINITY : op == ncclMax ? -INFINITY : 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const double value =
        small_input(rank, index, seed) * (op >= host_premul ? small_scalar(rank) : 1);
    result = op == ncclProd  ? result * value
             : op == ncclMin ? fmin(result, value)
             : op == ncclMax ? fmax(result, value)
                             : result + value;
  }
  return op == ncclAvg ? result / ranks : result;
}

bool is_reduction(const void* element, ncclDataType_t type, int op, int ranks, size_t index,
                  unsigned seed) {
  const struct Format format = formats[type];
  uint64_t bits = 0;
  memcpy(&bits, element, format.bytes);
  if (format.exponent_bits == 0) {
    return wrap(format, bits) == reduce_integers(format, op, ranks, index, seed);
  }
  // A mean of three is rounded, and a mean of four may be built on one. No mean is above 2.
  const double tolerance = op == ncclAvg && ranks > 2 ? ldexp(1, -fraction_bits(format)) : 0;
  return fabs(decode(format, bits) - reduce_floats(op, ranks, index, seed)) <= tolerance;
}
