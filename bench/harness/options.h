// The command line of the benchmark programs. docs/benchmarking.md describes the flags.
#pragma once

#include <ferrule/options.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/harness/case.h"

namespace ferrule::bench {

enum class Program : std::uint8_t { ferrule, mpi, gloo, raw, floor, nccl };

struct Options {
  std::string program;
  std::vector<Case> cases;  ///< Never empty.
  int peers = 2;
  int iterations = 20;
  int warmups = 5;
  int checks = 1;
  bool in_place = true;
  bool out_of_place = true;
  bool pin = false;
  bool same_clock = false;  ///< All peers run on one machine, so they can start at one instant.
  std::uint64_t seed = 1;
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  std::string json_path;

  // Ferrule.
  JoinOptions join;
  bool restore = true;
  bool resume = false;
  bool shared_buffers = false;
  bool recovery = false;
  bool sync = false;
  bool on_device = false;
  Rounding rounding = Rounding::nearest;
  bool freeze = false;
  int trials = 5;
  std::optional<double> moment;  ///< Of the signal, as a fraction of an ordinary operation.
  bool optimize_ring = false;
  std::string trace_path;

  // NCCL.
  std::string library = "libnccl.so.2";

  // Gloo across hosts. Without a store it starts all its peers itself.
  std::string store_path;
  std::string address = "127.0.0.1";
  int rank = 0;

  // Gloo, the raw exchange and the floor.
  std::string algorithm;
  std::size_t segment_bytes = std::size_t{1} << 20;
  std::size_t socket_buffer_bytes = 0;
};

/// Parses the command line and calls `body`. Prints any error, and returns the exit status.
int run_program(Program program, int argc, char** argv,
                const std::function<void(const Options&)>& body);

}  // namespace ferrule::bench
