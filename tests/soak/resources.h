// The memory, threads and descriptors of a process, and whether they grow.
#pragma once

#include <dirent.h>
#include <fmt/format.h>
#include <sys/types.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

namespace ferrule::soak {

struct Reading {
  long memory_kib = 0;  ///< Resident and private: the shared rings come and go with the links.
  long pools_kib =
      0;  ///< A peer's slots, undo pages and pinned memory, which the above leaves out.
  long threads = 0;
  long descriptors = 0;
};

inline Reading read_resources(pid_t pid) {
  Reading reading;
  if (std::FILE* status = std::fopen(fmt::format("/proc/{}/status", pid).c_str(), "re")) {
    for (char line[256]; std::fgets(line, sizeof(line), status) != nullptr;) {
      std::sscanf(line, "RssAnon: %ld", &reading.memory_kib);
      std::sscanf(line, "Threads: %ld", &reading.threads);
    }
    std::fclose(status);
  }
  if (DIR* folder = ::opendir(fmt::format("/proc/{}/fd", pid).c_str())) {
    while (const dirent* entry = ::readdir(folder)) reading.descriptors += entry->d_name[0] != '.';
    ::closedir(folder);
  }
  return reading;
}

/// Compares the medians of the first and the last third of its readings.
class Trend {
 public:
  Trend(std::string name, const Reading& slack) : name_(std::move(name)), slack_(slack) {}

  void add(const Reading& reading) { readings_.push_back(reading); }

  /// Prints the comparison, and says whether all stayed within the slack.
  [[nodiscard]] bool report() const {
    const std::size_t third = readings_.size() / 3;
    fmt::print("{}, {} readings{}\n", name_, readings_.size(), third == 0 ? ": too few" : "");
    if (third == 0) return true;
    bool flat = true;
    for (const Gauge& gauge : gauges) {
      const long early = median(std::span(readings_).first(third), gauge.field);
      const long late = median(std::span(readings_).last(third), gauge.field);
      if (early == 0 && late == 0) continue;
      const bool grew = gauge.judged && late > early + slack_.*gauge.field;
      fmt::print("  {:<24}{:>9} ->{:>9}  {}\n", gauge.name, early, late,
                 gauge.judged
                     ? fmt::format("{} +{}", grew ? "GREW past" : "within", slack_.*gauge.field)
                     : "not judged under a sanitizer");
      flat = flat && !grew;
    }
    return flat;
  }

 private:
  struct Gauge {
    const char* name;
    long Reading::*field;
    bool judged;
  };

#ifdef FERRULE_SANITIZED
  // The sanitizers hold on to freed memory. LeakSanitizer checks each process that exits instead.
  static constexpr bool memory_is_judged = false;
#else
  static constexpr bool memory_is_judged = true;
#endif
  static constexpr std::array<Gauge, 4> gauges{
      {{"resident KiB, less pools", &Reading::memory_kib, memory_is_judged},
       {"KiB in pools", &Reading::pools_kib, true},
       {"threads", &Reading::threads, true},
       {"descriptors", &Reading::descriptors, true}}};

  static long median(std::span<const Reading> readings, long Reading::*field) {
    std::vector<long> values;
    for (const Reading& reading : readings) values.push_back(reading.*field);
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
  }

  std::string name_;
  Reading slack_;
  std::vector<Reading> readings_;
};

}  // namespace ferrule::soak
