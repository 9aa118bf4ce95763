// Limits of a call that more than one layer checks.
#pragma once

#include <ferrule/types.h>

#include <cstddef>

namespace ferrule {

/// 32 TiB, which keeps the number of a wave within 32 bits.
inline constexpr std::size_t max_buffer_bytes = std::size_t{1} << 45;

/// Sends that one peer may have unfinished.
inline constexpr std::size_t max_pending_sends = 4096;

/// Every number from zero up to this one names a type.
inline constexpr DataType last_data_type = DataType::float8_e5m2;

}  // namespace ferrule
