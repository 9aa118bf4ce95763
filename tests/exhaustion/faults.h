// Makes this process run out of memory, or has the kernel refuse it a system call, at a chosen
// step.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule::test {

enum class Shortage : std::uint8_t {
  one_allocation,   ///< One `operator new` throws.
  all_allocations,  ///< That one and all later ones.
  one_system_call,  ///< One fails as it does when the kernel lacks memory or descriptors.
  all_descriptors,  ///< Every call that would make a descriptor fails from that one on.
};

/// Begins at the step of that number, counted from 1 over all threads.
void begin_shortage(Shortage shortage, std::size_t step);
/// Returns whether that step was reached.
bool end_shortage();
/// Since the shortage began.
std::size_t steps_taken();

}  // namespace ferrule::test
