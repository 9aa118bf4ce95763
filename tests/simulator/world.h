// The simulated clock, processes and network. Everything that happens is an event in one queue, and
// every choice comes from one seeded generator, so a seed always plays out in the same way.
#pragma once

#include <fmt/format.h>

#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/base/clock.h"
#include "tests/simulator/counters.h"

namespace ferrule::simulator {

using namespace std::chrono_literals;

/// The options of every simulated peer.
inline constexpr Duration peer_timeout = 2s;
inline constexpr Duration master_timeout = 8 * peer_timeout;
inline constexpr Duration join_timeout = 100 * peer_timeout;

/// The finaliser of SplitMix64, over two words.
constexpr std::uint64_t mix(std::uint64_t a, std::uint64_t b) {
  std::uint64_t word = a * 0xD1342543DE82EF95 + b + 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

/// The standard distributions differ between libraries, and a seed must not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t next() { return mix(seed_, ++draws_); }
  std::size_t below(std::size_t limit) { return next() % limit; }
  bool percent(std::size_t chance) { return below(100) < chance; }
  Duration up_to(Duration limit) { return Duration(below(limit.count() + 1)); }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t draws_ = 0;
};

/// Ends the seed. The text begins with the name of the rule that was broken.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Ways to break the protocol from outside it, to show that the checks notice.
enum class Sabotage : std::uint8_t {
  none,
  forge_votes,
  strip_kept,
  drop_detach,
  skip_restore,
  skip_halt
};

/// The instants at which a fault does the most harm.
enum class Moment : std::uint8_t {
  frame,
  commit,
  report,
  verdict,
  adoption,
  admission,
  attach,
  repair
};

using Task = std::function<void()>;

struct Process {
  /// A killed process's kernel resets its connections. One that vanished says nothing more.
  enum class State : std::uint8_t { running, killed, vanished };

  std::string name;
  std::size_t host = 0;
  State state = State::running;
  TimePoint frozen_until{};
  /// Runs first after some freezes, as an expired timer may come before the waiting input.
  Task on_timer{};
  std::vector<Task> backlog{};

  [[nodiscard]] bool running() const { return state == State::running; }
};

/// Holds back what crosses the border of a set of hosts, as TCP would until it heals.
struct Partition {
  std::vector<bool> inside;
  bool outbound = true;
  bool inbound = true;
  bool spares_links = false;  ///< It cuts only the lines to the masters.
  TimePoint until;
};

/// Where a host is.
struct Place {
  std::size_t site = 0;
  std::size_t home = 0;  ///< Unless that is 0, only the hosts of the same home can dial it.

  [[nodiscard]] bool can_dial(const Place& other) const {
    return other.home == 0 || other.home == home;
  }
};

/// One direction of a connection.
struct Pipe {
  bool is_link = false;
  TimePoint last_arrival{};
};

class World {
 public:
  World(std::uint64_t seed, bool tracing, Sabotage sabotage)
      : random(seed), sabotage(sabotage), tracing_(tracing) {}

  [[nodiscard]] TimePoint now() const { return now_; }
  /// The task of a process waits while it is frozen, and is dropped once it is dead.
  void at(TimePoint time, Process* process, Task task);
  void after(Duration delay, Process* process, Task task) {
    at(now_ + delay, process, std::move(task));
  }
  void run_next_event();
  void freeze(Process& process, Duration duration);

  /// When something that is sent now arrives: after all that went into the pipe before it.
  TimePoint arrival(const Process& from, const Process& to, Pipe& pipe);
  /// Not after now, if the way is free.
  [[nodiscard]] TimePoint blocked_until(const Process& from, const Process& to, bool is_link) const;
  void partition(Partition partition);
  void slow_down(std::size_t host, TimePoint until) { delays_.emplace_back(host, until); }

  void count(Counter counter) { ++counters[static_cast<std::size_t>(counter)]; }
  [[nodiscard]] bool tracing() const { return tracing_; }
  template <class... Args>
  void trace(std::string_view who, fmt::format_string<Args...> format, Args&&... args) const {
    if (tracing_) write_trace(who, fmt::format(format, std::forward<Args>(args)...));
  }

  Random random;
  const Sabotage sabotage;
  Duration latency{};
  /// By host, or empty if the network is one LAN. Trial dials then pass at once.
  std::vector<Place> places;
  bool master_relays = false;
  std::function<void(Moment, Process&)> on_moment;
  Counters counters{};
  std::uint64_t events = 0;
  std::uint64_t fingerprint = 0;  ///< Of the time and order of all events.

 private:
  struct Event {
    TimePoint time;
    std::uint64_t order;
    std::size_t slot;

    bool operator>(const Event& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };

  void thaw(Process& process);
  void write_trace(std::string_view who, std::string_view text) const;

  bool tracing_;
  TimePoint now_{};
  std::uint64_t scheduled_ = 0;
  std::vector<Event> queue_;
  std::vector<std::pair<Process*, Task>> slots_;
  std::vector<std::size_t> free_slots_;
  std::vector<Partition> partitions_;
  std::vector<std::pair<std::size_t, TimePoint>> delays_;
};

/// As the reactor's `Timer`.
class Alarm {
 public:
  Alarm(World& world, Process& process, Task task)
      : world_(world), process_(process), task_(std::move(task)) {}

  void fire_by(TimePoint time);

 private:
  World& world_;
  Process& process_;
  Task task_;
  TimePoint due_ = never;
};

}  // namespace ferrule::simulator
