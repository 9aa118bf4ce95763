// The table on standard output, in the layout of nccl-tests, and the JSON file.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "bench/harness/measure.h"

namespace ferrule::bench {

struct Row {
  Case what;
  std::optional<Measurement> out_of_place;
  std::optional<Measurement> in_place;
  std::string_view baseline{};  ///< Its name, if it is a baseline of the case before it.
};

void print_heading(const Options& options);
void print_row(const Options& options, const Row& row);
void finish_report(const Options& options, const std::vector<Row>& rows,
                   const std::optional<History>& history);

struct RecoveryRow {
  Case what;
  std::vector<double> ordinary_us;  ///< One for each trial.
  std::vector<double> recovery_us;  ///< Likewise.
  int missed = 0;                   ///< Trials run again, as the signal interrupted no operation.
  std::size_t wrong = 0;
};

void print_recovery_heading(const Options& options);
void print_row(const RecoveryRow& row);
void finish_report(const Options& options, const std::vector<RecoveryRow>& rows);

struct SyncRow {
  struct Step {
    std::vector<double> times_us;
    std::size_t bytes_moved = 0;
  };

  Case what;
  Step hash{}, unchanged{}, one_bit{}, socket{}, catch_up{};
  std::size_t wrong = 0;
  std::size_t extra_memory_bytes = 0;
};

void finish_report(const Options& options, const std::vector<SyncRow>& rows);

}  // namespace ferrule::bench
