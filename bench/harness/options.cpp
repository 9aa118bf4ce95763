#include "bench/harness/options.h"

#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <optional>
#include <stdexcept>

#include "bench/harness/sweep.h"
#include "bench/harness/words.h"

namespace ferrule::bench {
namespace {

constexpr int usage_status = 2;
constexpr int max_iterations = 10'000'000;

template <class Target, class Parse>
CLI::Option* add_parsed(CLI::App& app, const std::string& names, Target& target, Parse parse,
                        const std::string& help) {
  const auto store = [&target, parse, names](const std::string& text) {
    try {
      target = parse(text);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError(names, error.what());
    }
  };
  return app.add_option_function<std::string>(names, store, help);
}

CLI::Option* add_count(CLI::App& app, const std::string& names, int& target, int least, int most,
                       const std::string& help) {
  return app.add_option(names, target, help)->check(CLI::Range(least, most))->capture_default_str();
}

CLI::Option* add_off_switch(CLI::App& app, const std::string& name, bool& target,
                            const std::string& help) {
  return app.add_flag_callback(
      name, [&target] { target = false; }, help);
}

// Checked now, so that a long run does not end with nowhere to put its results.
std::string writable_path(const std::string& text) {
  namespace fs = std::filesystem;
  const fs::path path = fs::current_path() / text;
  const fs::path needed = fs::exists(path) ? path : path.parent_path() / ".";
  if (fs::is_directory(path) || access(needed.c_str(), W_OK) != 0) {
    throw std::invalid_argument(fmt::format("cannot write a file at '{}'", text));
  }
  return text;
}

void add_sweep_flags(CLI::App& app, Sweep& sweep) {
  add_parsed(app, "-b,--minbytes", sweep.min_bytes, parse_size, "First size [32M]");
  add_parsed(app, "-e,--maxbytes", sweep.max_bytes, parse_size, "Last size [32M]");
  add_parsed(app, "-i,--stepbytes", sweep.step_bytes, parse_size, "Add this each step [1M]");
  add_count(app, "-f,--stepfactor", sweep.step_factor, 1, 1 << 30, "Above 1: multiply instead");
  add_parsed(app, "-d,--datatype", sweep.types, parse_types, "A type, or all [float32]");
  add_parsed(app, "-o,--op", sweep.ops, parse_ops, "A reduction, or all [sum]");
  add_parsed(app, "-r,--root", sweep.root, parse_root, "A rank, or all [0]");
}

void add_loop_flags(CLI::App& app, Options& options) {
  add_count(app, "-n,--iters", options.iterations, 1, max_iterations, "Timed iterations");
  add_count(app, "-w,--warmup_iters", options.warmups, 0, max_iterations, "Untimed iterations");
  add_count(app, "-c,--check", options.checks, 0, max_iterations, "Checked iterations");
  add_parsed(app, "-J,--output_file", options.json_path, writable_path, "Write JSON here");
  app.add_option("--seed", options.seed, "Seed of the data")->capture_default_str();
  app.add_flag("--same-clock", options.same_clock, "On one machine: start all peers at once");
  auto* in_place = add_off_switch(app, "--in-place", options.out_of_place, "Only in place");
  add_off_switch(app, "--out-of-place", options.in_place, "Only out of place")->excludes(in_place);
}

void add_process_flags(CLI::App& app, Options& options) {
  add_count(app, "--peers", options.peers, 1, 1024, "Processes");
  app.add_flag("--pin", options.pin, "Pin each process that is started to one core");
  add_parsed(app, "-T,--timeout", options.timeout, parse_duration, "Longest wait [300s]");
}

void add_master_flag(CLI::App& app, Options& options) {
  app.add_option("--master", options.join.master, "Be one of the peers, at this HOST:PORT")
      ->excludes("--pin");
}

void add_ferrule_flags(CLI::App& app, Options& options, Sweep& sweep) {
  auto* quantize =
      add_parsed(app, "--quantize", sweep.codec, parse_codec, "A codec, such as int8 [none]");
  app.add_flag_callback(
         "--stochastic", [&options] { options.rounding = Rounding::stochastic; },
         "Round stochastically")
      ->needs(quantize);
  add_master_flag(app, options);
  add_parsed(app, "--device", options.on_device, parse_device, "Buffers on cpu or cuda [cpu]");
  add_off_switch(app, "--no-restore", options.restore, "Keep no undo copy in place");
  app.add_flag("--resume", options.resume, "all_reduce, recovery: use OnPeerLoss::resume");
  app.add_flag("--shared-buffers", options.shared_buffers, "Use Buffer::allocate_shared");
  app.add_option("--reactors", options.join.reactors, "Reactor threads")->check(CLI::Range(1, 256));
  add_parsed(app, "--zero-copy", options.join.zero_copy, parse_zero_copy, "auto, always or never");
  add_parsed(app, "--peer-timeout", options.join.peer_timeout, parse_duration,
             "A peer that is silent this long is lost [10s]");
  app.add_flag("--freeze", options.freeze, "recovery: send SIGSTOP, not SIGKILL");
  app.add_option("--moment", options.moment, "recovery: signal at this fraction of an operation")
      ->check(CLI::Range(0.0, 1.0));
  add_count(app, "--trials", options.trials, 1, 10'000, "recovery: peers to lose, one per group");
}

void add_network_flags(CLI::App& app, Options& options) {
  JoinOptions& join = options.join;
  app.add_option("--streams", join.streams, "TCP streams of a link; 0 adapts [0]")
      ->check(CLI::Range(0, 128));
  app.add_flag("--checksums", join.checksums, "Check each slice on TCP");
  add_off_switch(app, "--no-encrypt", join.encrypt, "With a secret, only authenticate");
  app.add_option("--backup", join.backup, "This host's IP on a second network");
  app.add_option("--rank-key", join.rank_key, "Peers are ranked by this [0]")->needs("--master");
  app.add_option("--site", join.site, "A label for where this peer runs")->needs("--master");
  app.add_flag("--optimize-ring", options.optimize_ring,
               "Measure the links and order the ring first");
  add_parsed(app, "--trace", options.trace_path, writable_path, "Write rank 0's flows here");
}

void add_store_flags(CLI::App& app, Options& options) {
  auto* store = app.add_option("--store", options.store_path,
                               "Be one of the peers, which meet in this empty folder")
                    ->check(CLI::ExistingDirectory)
                    ->excludes("--pin");
  store->needs(add_count(app, "--rank", options.rank, 0, 1023, "This peer's rank")->needs(store));
  app.add_option("--address", options.address, "The IP to listen on")->capture_default_str();
}

void add_tuning_flags(CLI::App& app, Options& options, const std::vector<std::string>& algorithms) {
  options.algorithm = algorithms.front();
  app.add_option("--algorithm", options.algorithm)
      ->transform(CLI::IsMember(algorithms, CLI::ignore_case))
      ->capture_default_str();
  add_parsed(app, "--segment", options.segment_bytes, parse_size, "Bytes per piece [1M]");
}

void refuse(const CLI::App& app, std::initializer_list<const char*> flags, const char* reason) {
  for (const char* flag : flags) {
    if (app.count(flag) > 0) throw std::invalid_argument(fmt::format("{} {}", flag, reason));
  }
}

// Empty if the help was asked for.
std::optional<Options> parse(Program program, int argc, char** argv) {
  Options options{.program = std::filesystem::path(argv[0]).filename()};
  Sweep sweep;
  std::string name;
  const bool is_ferrule = program == Program::ferrule;

  CLI::App app("Times and checks a collective. Sizes are written as 4096, 4K or 64MiB.");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("COLLECTIVE", name,
                 list(collective_words()) + (is_ferrule ? ", recovery, sync" : ""))
      ->required();
  add_sweep_flags(app, sweep);
  add_loop_flags(app, options);
  if (program == Program::mpi) {
    // The launcher decides, and has told each process before MPI starts.
    app.add_option("--peers", options.peers)->envname("OMPI_COMM_WORLD_SIZE")->group("");
  } else {
    add_process_flags(app, options);
  }
  if (is_ferrule) {
    add_ferrule_flags(app, options, sweep);
    add_network_flags(app, options);
  }
  if (program == Program::nccl) {
    add_master_flag(app, options);
    app.add_option("--library", options.library, "The NCCL to load")->capture_default_str();
  }
  if (program == Program::gloo) {
    add_store_flags(app, options);
    add_tuning_flags(app, options, {"ring", "bcube", "chunked", "halving"});
  }
  if (program == Program::floor)
    add_tuning_flags(app, options, {"splice", "send", "pull", "mapped"});
  if (program == Program::raw) {
    add_tuning_flags(app, options, {"poll", "spin", "threads"});
    add_parsed(app, "--socket-buffer", options.socket_buffer_bytes, parse_size,
               "SO_SNDBUF; 0 leaves it to the kernel [0]");
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return std::nullopt;
  }

  options.recovery = is_ferrule && fold(name) == "recovery";
  options.sync = is_ferrule && fold(name) == "sync";
  if (is_ferrule && !options.recovery)
    refuse(app, {"--freeze", "--trials", "--moment"}, "applies only to recovery");
  if (options.recovery || options.sync) {
    refuse(app,
           {"--no-restore", "--out-of-place", "--device", "--optimize-ring", "--trace",
            "--same-clock"},
           "does not apply to recovery or sync");
    if (!options.moment)
      refuse(app, {"--master"}, "does not apply to sync, and recovery needs --moment with it");
    if (app.count("--master") > 0) {
      refuse(app, {"--trials"}, "needs local peers, since the others cannot be started again");
      options.trials = 1;
    }
    if (options.peers < 2) throw std::invalid_argument(name + " needs --peers 2 or more");
    if (!sweep.max_bytes) sweep.max_bytes = sweep.min_bytes;
  } else {
    sweep.collective = look_up(collective_words(), name, "collective");
  }
  if (is_ferrule && (options.sync || sweep.collective != Collective::all_reduce)) {
    refuse(app, {"--resume"}, "applies only to all_reduce and recovery");
  }
  if ((is_ferrule || program == Program::nccl) && app.count("--master") > 0 &&
      options.join.master.empty()) {
    throw std::invalid_argument("--master must not be empty");
  }
  if (options.library.empty()) throw std::invalid_argument("--library must not be empty");
  if (options.rank >= options.peers) throw std::invalid_argument("--rank must be below --peers");
  if (options.segment_bytes == 0) throw std::invalid_argument("--segment must not be 0");
  if (!options.out_of_place && !shape_of(sweep.collective).has_in_place) {
    throw std::invalid_argument(fmt::format("{} has no in-place form", name));
  }
  options.cases = cases_of(sweep, options.peers);
  if (options.sync) refuse(app, {"--quantize"}, "does not apply to sync");
  if (options.sync && options.cases.front().count == 0) {
    throw std::invalid_argument("sync needs a size of one element or more");
  }
  return options;
}

}  // namespace

int run_program(Program program, int argc, char** argv,
                const std::function<void(const Options&)>& body) {
  int failure_status = usage_status;
  try {
    const std::optional<Options> options = parse(program, argc, argv);
    failure_status = EXIT_FAILURE;
    if (options) body(*options);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", program_invocation_short_name, error.what());
    return failure_status;
  }
}

}  // namespace ferrule::bench
