// What the supervisor and its peers share: the settings of a run, and the events that peers report.
#pragma once

#include <ferrule/result.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <string>
#include <string_view>

#include "tests/soak/coverage.h"
#include "tests/soak/resources.h"

namespace ferrule::soak {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using std::chrono::milliseconds;

inline constexpr std::size_t max_group_size = 6;
inline constexpr std::size_t max_calls_in_flight = 4;

/// A peer leaves, or aborts, and joins again.
inline constexpr int leave_signal = SIGUSR1;
inline constexpr int abort_signal = SIGUSR2;
/// A peer leaves, and its process ends.
inline constexpr int exit_signal = SIGTERM;
/// A peer resets TCP connections of its own, and stays. A peer that is still starting ignores it.
inline constexpr int reset_signal = SIGURG;

struct Settings {
  milliseconds duration{60'000};
  std::uint64_t seed = 1;
  milliseconds fault_interval{1000};
  milliseconds peer_timeout{1000};
  std::string secret = "the secret of the soak test";  ///< Empty for a run without TLS.
  bool device = false;
  bool verbose = false;

  /// A group made by `split` can lose its quorum, and holds its members up for this long.
  [[nodiscard]] milliseconds master_timeout() const { return 8 * peer_timeout; }
  [[nodiscard]] milliseconds hang_limit() const { return 20 * peer_timeout; }
};

/// SplitMix64, so that a seed means the same with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed, std::uint64_t stream = 0) : state_(seed) {
    state_ = next() ^ stream;
  }

  std::uint64_t next() {
    std::uint64_t value = state_ += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  }
  std::size_t below(std::size_t limit) { return next() % limit; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }
  milliseconds between(milliseconds low, milliseconds high) {
    return low + milliseconds(below((high - low).count() + 1));
  }

 private:
  std::uint64_t state_;
};

enum class CallKind : std::uint8_t {
  all_reduce,
  barrier,
  broadcast,
  reduce,
  all_gather,
  uneven_all_gather,
  reduce_scatter,
  uneven_reduce_scatter,
  gather,
  scatter,
  all_to_all,
  uneven_all_to_all,
  scan,
  exclusive_scan,
  send_receive,
  split,
  sync,
};

inline constexpr std::array<std::string_view, 17> call_names{
    "all_reduce", "barrier",           "broadcast",      "reduce",
    "all_gather", "uneven all_gather", "reduce_scatter", "uneven reduce_scatter",
    "gather",     "scatter",           "all_to_all",     "uneven all_to_all",
    "scan",       "exclusive_scan",    "send/receive",   "split",
    "sync"};

inline std::string_view name_of(CallKind kind) {
  return call_names[static_cast<std::size_t>(kind)];
}

/// Sets of peers are masks over the ranks at the start of the round.
struct Outcome {
  CallKind kind{};
  ErrorCode error{};  ///< Zero if it committed.
  std::uint32_t attempts = 0;
  std::uint32_t contributors = 0;
  std::uint32_t lost_partners = 0;  ///< Those for whose loss a send or receive failed.
  std::uint64_t digest =
      0;  ///< Of a quantised result that all peers get, whose bits none can predict.
  std::uint64_t ranges = 0;  ///< A digest of those of a call that resumes.
};

/// Calls that were in flight together.
struct Round {
  std::size_t calls = 0;
  std::array<Outcome, max_calls_in_flight> outcomes{};
};

/// One turn of the peers' loop, as one peer saw it.
struct Step {
  std::uint64_t number = 0;
  TimePoint began;  ///< The peer was still a member after this, though perhaps not at the end.
  std::array<std::uint64_t, max_group_size> members{};  ///< Ids by rank, then zeros.
  Round round;
  std::size_t color = 0;
  Round split_round;  ///< Empty unless the peer stayed in the group of its color to the end.
};

struct Event {
  enum class Kind : std::uint8_t { joining, joined, step, reading, seen, out };

  Kind kind{};
  std::size_t process = 0;
  std::uint64_t id = 0;
  bool io_uring = false;
  Step step;
  Reading reading;
  Coverage seen;
  std::array<char, 320> reason{};  ///< Why it is out.
};

inline std::string loopback(std::uint16_t port) { return "127.0.0.1:" + std::to_string(port); }

inline std::string process_name(std::size_t process) { return "peer-" + std::to_string(process); }

}  // namespace ferrule::soak
