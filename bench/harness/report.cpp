#include "bench/harness/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace ferrule::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view case_columns = "{:>12}  {:>12}  {:>8}  {:>10}  {:>4}";
constexpr std::string_view time_columns = "  {:>9}  {:>6}  {:>6}  {:>6}";
constexpr std::string_view recovery_columns = "  {:>9}  {:>9}  {:>9}  {:>9}  {:>6}  {:>6}";

// Flushed, so that a reader at the end of a pipe sees each row when it is ready.
void print_line(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

void print_column_names(const std::string& names, const std::string& units) {
  print_line("#" + fmt::format(case_columns, "size", "count", "type", "redop", "root").substr(1) +
             names);
  print_line("#" + fmt::format(case_columns, "(B)", "(elements)", "", "", "").substr(1) + units);
}

std::string fixed(double value) { return fmt::format("{:.2f}", value); }
std::string_view op_of(const Case& what) {
  return what.shape().reduces ? name_of(what.op) : "none";
}
int root_of(const Case& what) { return what.shape().rooted ? what.root : -1; }

double algbw(const Case& what, const Measurement& measurement) {
  return static_cast<double>(what.bytes()) / measurement.time_us.median / 1e3;
}

double busbw(const Case& what, const Measurement& measurement) {
  return algbw(what, measurement) * what.bus_factor();
}

std::string cells(const Case& what) {
  return fmt::format(case_columns, what.bytes(), what.count, name_of(what.type), op_of(what),
                     root_of(what));
}

std::string cells(const Options& options, const Case& what, const std::optional<Measurement>& got) {
  if (!got) return fmt::format(time_columns, "N/A", "N/A", "N/A", "N/A");
  return fmt::format(time_columns, fixed(got->time_us.median), fixed(algbw(what, *got)),
                     fixed(busbw(what, *got)),
                     options.checks > 0 ? std::to_string(got->wrong) : "N/A");
}

Json to_json(const Case& what) {
  return {{"bytes", what.bytes()},
          {"count", what.count},
          {"type", name_of(what.type)},
          {"op", op_of(what)},
          {"root", root_of(what)}};
}

Json to_json(const Spread& time_us) {
  return {{"time_us", time_us.median}, {"min_us", time_us.min}, {"max_us", time_us.max}};
}

Json to_json(const Options& options, const Case& what, const Measurement& got) {
  Json json = to_json(got.time_us);
  json["first_us"] = got.first_us;
  json["algbw"] = algbw(what, got);
  json["busbw"] = busbw(what, got);
  json["wrong"] = options.checks > 0 ? Json(got.wrong) : Json();
  json["extra_memory_bytes"] = got.extra_memory_bytes;
  if (what.codec != Codec::none) json["relative_error"] = got.relative_error;
  if (what.bytes() > 0) json["cpu_s_per_gb"] = got.cpu_us * 1e3 / static_cast<double>(what.bytes());
  return json;
}

Json to_json(const History& history) {
  Json json{
      {"ring", history.ring}, {"failovers", history.failovers}, {"attempts", history.attempts}};
  if (const auto& optimization = history.optimization) {
    json["optimize_ring"] = {{"time_us", optimization->time_us}, {"probes", optimization->probes}};
  }
  return json;
}

void print_history(const History& history) {
  if (const auto& optimization = history.optimization) {
    print_line(fmt::format("# Optimising the ring  : {} ms, {} probes",
                           fixed(optimization->time_us / 1e3), optimization->probes));
    print_line(fmt::format("# Ring                 : {}", fmt::join(history.ring, " ")));
  }
  if (history.failovers > 0 || history.attempts > 1) {
    print_line(fmt::format("# Failovers            : {}", history.failovers));
    print_line(fmt::format("# Most attempts        : {}", history.attempts));
  }
}

void write_json(const Options& options, std::string_view name, const Json& results,
                const std::optional<History>& history = std::nullopt) {
  if (options.json_path.empty()) return;
  Json json{{"collective", name}, {"peers", options.peers}, {"results", results}};
  if (history) json.update(to_json(*history));
  std::ofstream file(options.json_path);
  file << json.dump(2) << '\n';
  if (!file.flush()) throw std::runtime_error("cannot write " + options.json_path);
}

}  // namespace

void print_heading(const Options& options) {
  print_line(fmt::format("# {} {}  peers: {}  warmup iters: {}  iters: {}  validation: {}\n#",
                         options.program, options.cases.front().shape().name, options.peers,
                         options.warmups, options.iterations, options.checks));
  print_line(fmt::format("#{:53}{:^35}{:^35}", "", "out-of-place", "in-place"));
  const std::string names = fmt::format(time_columns, "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format(time_columns, "(us)", "(GB/s)", "(GB/s)", "");
  print_column_names(names + names, units + units);
}

void print_row(const Options& options, const Row& row) {
  const std::string label =
      row.baseline.empty() ? cells(row.what) : fmt::format("#{:>53}", row.baseline);
  print_line(label + cells(options, row.what, row.out_of_place) +
             cells(options, row.what, row.in_place));
}

void finish_report(const Options& options, const std::vector<Row>& rows,
                   const std::optional<History>& history) {
  Json results = Json::array();
  std::size_t wrong = 0;
  std::size_t extra_memory_bytes = 0;
  double busbw_sum = 0;
  double relative_error = 0;
  int measurements = 0;
  for (const Row& row : rows) {
    const bool is_baseline = !row.baseline.empty();
    Json& result = is_baseline ? results.back()["baselines"][std::string(row.baseline)]
                               : results.emplace_back(to_json(row.what));
    const auto add = [&](const char* key, const std::optional<Measurement>& got) {
      if (!got) return;
      result[key] = to_json(options, row.what, *got);
      wrong += got->wrong;
      if (is_baseline) return;
      extra_memory_bytes = std::max(extra_memory_bytes, got->extra_memory_bytes);
      busbw_sum += busbw(row.what, *got);
      relative_error = std::max(relative_error, got->relative_error);
      ++measurements;
    };
    add("out_of_place", row.out_of_place);
    add("in_place", row.in_place);
  }
  if (options.checks > 0) {
    print_line(fmt::format("# Out of bounds values : {} {}", wrong, wrong == 0 ? "OK" : "FAILED"));
  }
  print_line(fmt::format("# Avg bus bandwidth    : {:.4f}", busbw_sum / measurements));
  print_line(fmt::format("# Memory over buffers  : {} MiB", extra_memory_bytes >> 20));
  if (rows.front().what.codec != Codec::none) {
    print_line(fmt::format("# Relative L2 error    : {:.3f}%", 100 * relative_error));
  }
  if (history) print_history(*history);
  write_json(options, rows.front().what.shape().name, results, history);
}

void print_recovery_heading(const Options& options) {
  print_line(fmt::format("# {} recovery  peers: {}  signal: {}  peer timeout: {} ms  trials: {}\n#",
                         options.program, options.peers, options.freeze ? "SIGSTOP" : "SIGKILL",
                         options.join.peer_timeout.count(), options.trials));
  print_column_names(
      fmt::format(recovery_columns, "ordinary", "recovery", "min", "max", "missed", "#wrong"),
      fmt::format(recovery_columns, "(ms)", "(ms)", "(ms)", "(ms)", "", ""));
}

void print_row(const RecoveryRow& row) {
  const Spread recovery_us = spread_of(row.recovery_us);
  print_line(cells(row.what) +
             fmt::format(recovery_columns, fixed(spread_of(row.ordinary_us).median / 1e3),
                         fixed(recovery_us.median / 1e3), fixed(recovery_us.min / 1e3),
                         fixed(recovery_us.max / 1e3), row.missed, row.wrong));
}

void finish_report(const Options& options, const std::vector<RecoveryRow>& rows) {
  Json results = Json::array();
  for (const RecoveryRow& row : rows) {
    Json result = to_json(row.what);
    result["ordinary"] = to_json(spread_of(row.ordinary_us));
    result["recovery"] = to_json(spread_of(row.recovery_us));
    result["recovery"]["trials_us"] = row.recovery_us;
    result["missed"] = row.missed;
    result["wrong"] = row.wrong;
    results.push_back(result);
  }
  write_json(options, "recovery", results);
}

void finish_report(const Options& options, const std::vector<SyncRow>& rows) {
  constexpr std::string_view columns = "{:>12}  {:<10}  {:>9}  {:>9}  {:>9}  {:>12}";
  print_line(fmt::format("# {} sync  peers: {}  iters: {}", options.program, options.peers,
                         options.iterations));
  print_line(
      "#" +
      fmt::format(columns, "size (B)", "step", "time (ms)", "min", "max", "moved (B)").substr(1));
  Json results = Json::array();
  for (const SyncRow& row : rows) {
    Json result{{"bytes", row.what.bytes()},
                {"wrong", row.wrong},
                {"extra_memory_bytes", row.extra_memory_bytes}};
    const std::pair<const char*, const SyncRow::Step*> steps[] = {{"hash", &row.hash},
                                                                  {"unchanged", &row.unchanged},
                                                                  {"one_bit", &row.one_bit},
                                                                  {"socket", &row.socket},
                                                                  {"catch_up", &row.catch_up}};
    for (const auto& [name, step] : steps) {
      const Spread time_us = spread_of(step->times_us);
      print_line(fmt::format(columns, row.what.bytes(), name, fixed(time_us.median / 1e3),
                             fixed(time_us.min / 1e3), fixed(time_us.max / 1e3),
                             step->bytes_moved));
      result[name] = to_json(time_us);
      result[name]["bytes_moved"] = step->bytes_moved;
    }
    results.push_back(result);
  }
  print_line(fmt::format("# Memory over buffers  : {} MiB", rows.back().extra_memory_bytes >> 20));
  write_json(options, "sync", results);
}

}  // namespace ferrule::bench
