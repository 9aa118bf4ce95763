#include "bench/harness/measure.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "bench/harness/data.h"
#include "bench/harness/report.h"

namespace ferrule::bench {
namespace {

// The kernel aligns a mapping to huge pages only if its size is a multiple of them.
std::shared_ptr<std::byte> map(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const std::size_t size = (bytes / huge_page + 1) * huge_page;
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            fmt::format("cannot allocate a buffer of {} bytes", bytes));
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [size](std::byte* start) { munmap(start, size); }};
}

double process_cpu_us() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
}

Call place(const Case& what, int rank, bool in_place, const Memory& input, const Memory& output) {
  if (!in_place) return {what, false, input.data, output.data};
  std::byte* own_part = output.data + (what.split() ? rank * what.part_bytes() : 0);
  return {what, true, what.shape().input_per_rank ? output.data : own_part,
          what.shape().output_per_rank ? output.data : own_part};
}

double time_us_of(const Operation& operation) {
  const Clock::time_point start = Clock::now();
  operation.run();
  return Microseconds(Clock::now() - start).count();
}

// Over a long link, peers leave a barrier up to a crossing apart, and the early ones would count
// their wait as the operation's time. So with one clock they agree on an instant, which is twice as
// far away as it takes to agree.
void line_up(Backend& backend, const Options& options) {
  backend.barrier();
  if (!options.same_clock) return;
  const auto now_us = [] { return Microseconds(Clock::now().time_since_epoch()).count(); };
  double last_here_us = now_us();
  backend.maximum({&last_here_us, 1});
  const double agreed_us = now_us();
  double start_us = agreed_us + 2 * (agreed_us - last_here_us);
  backend.maximum({&start_us, 1});
  std::this_thread::sleep_for(Microseconds(start_us - now_us()));
}

struct Check {
  std::size_t wrong;
  double time_us;
};

// Runs the operation once, on data of its own.
Check check(Backend& backend, const Options& options, const Call& call, const Operation& operation,
            std::uint64_t seed) {
  const int rank = backend.rank;
  const Data data(call, seed);
  const Pattern input = data.input(rank);
  std::memset(call.output, 0xff, call.output_count() * size_of(call.type));
  input.fill(call.input, call.input_count());
  operation.put();
  line_up(backend, options);
  const double time_us = time_us_of(operation);
  backend.barrier();
  operation.fetch();
  return {data.count_wrong(rank, operation.result) +
              (call.in_place ? 0 : input.count_wrong(call.input, call.input_count())),
          time_us};
}

}  // namespace

double peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

Spread spread_of(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  const double median = (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
  return {median, samples.front(), samples.back()};
}

Memory::Memory(std::size_t bytes, const std::shared_ptr<std::byte>& given)
    : owner(given ? given : map(bytes)), data(owner.get()), bytes(bytes) {
  std::memset(data, 0, bytes);
}

Measurement measure(Backend& backend, const Options& options, const Case& what, bool in_place,
                    const Memory& input, const Memory& output) {
  const Call call = place(what, backend.rank, in_place, input, output);
  const Operation operation = backend.prepare(call);
  std::size_t wrong = 0;
  std::optional<double> first_us;
  for (int round = 1; round <= options.checks; ++round) {
    const Check checked = check(backend, options, call, operation, options.seed + round);
    wrong += checked.wrong;
    if (!first_us) first_us = checked.time_us;
  }

  const Data data(what, options.seed);
  const Pattern pattern = data.input(backend.rank);
  std::vector<double> times_us(options.iterations);
  double cpu_us = 0;
  for (int iteration = -options.warmups; iteration < options.iterations; ++iteration) {
    // A reduction of its own results would soon run on infinities.
    if (in_place || iteration == -options.warmups) {
      pattern.fill(call.input, call.input_count());
      operation.put();
      line_up(backend, options);
    } else if (options.same_clock) {
      line_up(backend, options);
    }
    const double cpu_before_us = process_cpu_us();
    const double time_us = time_us_of(operation);
    if (!first_us) first_us = time_us;
    if (iteration >= 0) {
      times_us[iteration] = time_us;
      cpu_us += (process_cpu_us() - cpu_before_us) / options.iterations;
    }
    // A rank that is done must not take a core from one that is still being timed.
    backend.barrier();
  }
  operation.fetch();
  if (options.checks > 0) wrong += data.count_wrong(backend.rank, operation.result);

  std::vector<double> wrong_by_rank(backend.peers);
  wrong_by_rank[backend.rank] = static_cast<double>(wrong);
  double costs[] = {
      cpu_us, peak_resident_bytes() - static_cast<double>(input.bytes + output.bytes),
      what.codec == Codec::none ? 0 : data.relative_error(backend.rank, operation.result),
      *first_us};
  backend.maximum(times_us);
  backend.maximum(costs);
  backend.maximum(wrong_by_rank);
  // This rank's own count does not depend on the library that is being checked.
  wrong_by_rank[backend.rank] = 0;
  for (const double count : wrong_by_rank) wrong += static_cast<std::size_t>(count);
  return {spread_of(times_us),
          costs[0],
          wrong,
          static_cast<std::size_t>(std::max(costs[1], 0.0)),
          costs[2],
          costs[3]};
}

void run_cases(Backend& backend, const Options& options, const std::vector<Baseline>& baselines) {
  const auto wanted = [&](const Case& what, bool in_place) {
    return (in_place ? options.in_place && what.shape().has_in_place : options.out_of_place) &&
           backend.supports(what, in_place);
  };
  std::vector<Case> cases = options.cases;
  std::erase_if(cases,
                [&](const Case& what) { return !wanted(what, false) && !wanted(what, true); });
  if (cases.empty()) {
    throw std::runtime_error(fmt::format("this library has no {} of that type, op and placement",
                                         options.cases.front().shape().name));
  }
  std::size_t largest = 0;
  for (const Case& what : cases) largest = std::max(largest, what.bytes());
  const std::size_t input_bytes = options.out_of_place ? largest : 0;
  const Memory input(input_bytes, backend.allocate(input_bytes));
  const Memory output(largest, backend.allocate(largest));

  if (backend.rank == 0) print_heading(options);
  std::vector<Row> rows;
  std::size_t wrong = 0;
  for (const Case& what : cases) {
    const auto run = [&](Backend& runner, bool in_place) -> std::optional<Measurement> {
      if (!wanted(what, in_place)) return std::nullopt;
      const Measurement measurement = measure(runner, options, what, in_place, input, output);
      wrong += measurement.wrong;
      return measurement;
    };
    rows.push_back({what, run(backend, false), run(backend, true)});
    if (backend.rank == 0) print_row(options, rows.back());
    for (const auto& [name, baseline] : baselines) {
      rows.push_back({what, run(*baseline, false), run(*baseline, true), name});
      if (backend.rank == 0) print_row(options, rows.back());
    }
  }
  const std::optional<History> history = backend.history();
  if (backend.rank == 0) finish_report(options, rows, history);
  // The first rank to fail ends the others, so the report must be out by then.
  backend.barrier();
  if (wrong > 0) throw std::runtime_error(fmt::format("{} elements were wrong", wrong));
}

}  // namespace ferrule::bench
