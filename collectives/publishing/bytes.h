// The memory of chunks, patches and frames. All functions here throw `std::bad_alloc`.
#pragma once

#include <memory>
#include <span>

#include "engine/base/memory.h"

namespace ferrule::publishing {

/// A subscriber passes a chunk on once it has all of it, so each hop costs one chunk's time.
inline constexpr std::size_t usual_chunk_bytes = 256 * kib;

/// Nothing changes them once they are filled, so any number of wires can send them while their
/// owner moves on.
using Bytes = std::shared_ptr<const Memory>;

Memory allocate_or_throw(std::size_t size);
/// The memory of a large chunk goes back to the system as soon as it is dropped, on any thread.
Bytes allocate_bytes(std::size_t size);
Bytes copy_of(std::span<const std::byte> bytes);

}  // namespace ferrule::publishing
