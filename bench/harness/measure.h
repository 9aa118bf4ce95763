// The one loop that times and checks every library.
#pragma once

#include <chrono>
#include <cstddef>
#include <vector>

#include "bench/harness/backend.h"
#include "bench/harness/options.h"

namespace ferrule::bench {

/// CLOCK_MONOTONIC, so the processes of one host can compare their readings.
using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;

struct Spread {
  double median = 0;
  double min = 0;
  double max = 0;
};

/// `samples` must not be empty.
Spread spread_of(std::vector<double> samples);

double peak_resident_bytes();

/// The same on every rank.
struct Measurement {
  Spread time_us;                      ///< Over the iterations, of the slowest rank's time in each.
  double cpu_us = 0;                   ///< Of the busiest process, all threads, for one operation.
  std::size_t wrong = 0;               ///< Over all ranks and checks.
  std::size_t extra_memory_bytes = 0;  ///< The highest resident peak so far, less the buffers.
  double relative_error = 0;           ///< Of a quantised result in the L2 norm, on the worst rank.
  double first_us = 0;  ///< The very first operation, be it a check, a warm-up or timed.
};

/// Resident memory on huge pages where the system allows them, the same for every library, unless
/// `given` holds the memory to use.
struct Memory {
  explicit Memory(std::size_t bytes, const std::shared_ptr<std::byte>& given = nullptr);

  const std::shared_ptr<std::byte> owner;
  std::byte* const data;
  const std::size_t bytes;
};

/// Collective. In place it uses only `output`.
Measurement measure(Backend& backend, const Options& options, const Case& what, bool in_place,
                    const Memory& input, const Memory& output);

/// Another way to do the same, measured right after each case.
struct Baseline {
  std::string_view name;
  Backend* backend;
};

/// Collective. Measures every case that the backend supports; rank 0 reports. Throws on every rank
/// if any element was wrong.
void run_cases(Backend& backend, const Options& options,
               const std::vector<Baseline>& baselines = {});

}  // namespace ferrule::bench
