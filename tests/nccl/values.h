// Inputs, and the results that they must give, worked out without any of Ferrule's code.
#pragma once

#include "harness.h"

/// The five of NCCL, and then a pre-multiplied sum with its scalar on the host and on the device.
enum { host_premul = ncclNumOps, device_premul, operator_count };

size_t size_of(ncclDataType_t type);

/// Writes the element that a rank gives at that index.
void write_input(void* place, ncclDataType_t type, int rank, size_t index, unsigned seed);
void write_scalar(void* place, ncclDataType_t type, int rank);

/// Whether the element is the reduction of the inputs at that index.
bool is_reduction(const void* element, ncclDataType_t type, int op, int ranks, size_t index,
                  unsigned seed);
