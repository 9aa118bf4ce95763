// All that the measuring loop knows about a library. Failures are exceptions, and end the run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "bench/harness/case.h"

namespace ferrule::bench {

/// A case with its memory. In place, the smaller side is this rank's part of the larger.
struct Call : Case {
  bool in_place = false;
  std::byte* input = nullptr;
  std::byte* output = nullptr;
};

struct Operation {
  std::function<void()> run;  ///< Blocks until this rank is done. Only this is timed.
  const std::byte* result;    ///< The call's output, unless the library has another convention.
  /// For buffers that are not on the host: take the call's memory there, and bring it back.
  std::function<void()> put = [] {};
  std::function<void()> fetch = [] {};
};

/// What a group of Ferrule's went through in the whole run.
struct History {
  struct Optimization {
    double time_us = 0;  ///< Of the slowest rank.
    std::size_t probes = 0;
  };

  std::vector<int> ring;
  std::optional<Optimization> optimization{};
  std::uint64_t failovers = 0;  ///< Of all ranks together.
  std::uint32_t attempts = 0;   ///< The most that a measured operation took.
};

class Backend {
 public:
  Backend(int rank, int peers) : rank(rank), peers(peers) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual bool supports(const Case& what, bool in_place) const = 0;
  /// Collective. Does the set-up that a user of the library could do once for many operations.
  virtual Operation prepare(const Call& call) = 0;

  /// Memory of the library's own kind. Null takes the ordinary kind.
  virtual std::shared_ptr<std::byte> allocate(std::size_t) { return nullptr; }

  virtual void barrier() = 0;
  /// Collective. Replaces each value with the largest that any rank has in its place.
  virtual void maximum(std::span<double> values) = 0;
  /// Collective.
  virtual std::optional<History> history() { return std::nullopt; }

  [[nodiscard]] int next() const { return (rank + 1) % peers; }
  [[nodiscard]] int previous() const { return (rank + peers - 1) % peers; }

  const int rank;
  const int peers;
};

}  // namespace ferrule::bench
