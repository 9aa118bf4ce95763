// The flags of `ferrule-soak`.
#include <fmt/format.h>

#include <charconv>
#include <stdexcept>

#include "tests/soak/supervisor.h"

namespace {

using ferrule::soak::milliseconds;
using ferrule::soak::Settings;

constexpr std::string_view usage = R"(usage: ferrule-soak [FLAG...]
Runs a master and 3 to 6 peers on loopback under random faults, and checks every result.

  --seconds N             how long faults go on (60)
  --seed N                decides the calls and the faults, but not their timing (1)
  --fault-interval-ms N   the mean time between faults (1000)
  --peer-timeout-ms N     the heartbeat deadline; a peer hangs after 20 of them (1000)
  --no-secret             run without a secret, and so without TLS
  --device                make half of the calls on CUDA memory, ordered on a stream
  --verbose               log each fault, and the decisions of the master and the peers
)";

std::uint64_t parse_number(std::string_view flag, std::string_view text, std::uint64_t low,
                           std::uint64_t high) {
  std::uint64_t value = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), value);
  if (parsed.ec != std::errc() || parsed.ptr != text.end() || value < low || value > high) {
    throw std::invalid_argument(fmt::format("{} needs a number from {} to {}", flag, low, high));
  }
  return value;
}

Settings parse_flags(int argc, char** argv) {
  Settings settings;
  for (int index = 1; index < argc; ++index) {
    const std::string_view flag = argv[index];
    const auto number = [&](std::uint64_t low, std::uint64_t high) {
      return parse_number(flag, ++index < argc ? argv[index] : "", low, high);
    };
    if (flag == "--seconds") {
      settings.duration = std::chrono::seconds(number(1, 1'000'000));
    } else if (flag == "--seed") {
      settings.seed = number(0, UINT64_MAX);
    } else if (flag == "--fault-interval-ms") {
      settings.fault_interval = milliseconds(number(1, 3'600'000));
    } else if (flag == "--peer-timeout-ms") {
      settings.peer_timeout = milliseconds(number(100, 60'000));
    } else if (flag == "--no-secret") {
      settings.secret.clear();
    } else if (flag == "--device") {
      settings.device = true;
    } else if (flag == "--verbose") {
      settings.verbose = true;
    } else {
      throw std::invalid_argument(fmt::format("unknown flag {}", flag));
    }
  }
  return settings;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == "--help") {
    fmt::print("{}", usage);
    return 0;
  }
  try {
    return ferrule::soak::supervise(parse_flags(argc, argv)) ? 0 : 1;
  } catch (const std::invalid_argument& error) {
    fmt::print(stderr, "ferrule-soak: {}\n{}", error.what(), usage);
    return 2;
  }
}
