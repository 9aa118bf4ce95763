// One call with its buffers, and the check of what it left in them.
#pragma once

#include <ferrule/communicator.h>

#include <optional>
#include <span>
#include <vector>

#include "tests/soak/device_twins.h"
#include "tests/soak/soak.h"

namespace ferrule::soak {

/// Ends this process at once, since unwinding would wait for the calls in flight.
[[noreturn]] void fail(std::string_view what);

class Trial {
 public:
  /// Draws the call from `seed` and the members, which are the same on every peer, and fills its
  /// input. `patience` limits the calls that nothing else would end: those in a group that may
  /// lose its quorum (`fragile`), and a receive from any rank.
  Trial(Communicator& communicator, std::uint64_t seed, milliseconds patience, bool fragile);

  /// With `may_use_device`, this peer makes every other call on device memory, in stream order.
  void start(bool may_use_device);
  /// Waits, and fails the process on a wrong bit, a changed input or an error that cannot be.
  Outcome finish();

  /// The error of a call that failed.
  [[nodiscard]] const Error& error() const { return error_; }

 private:
  using Words = std::span<std::uint32_t>;
  using Ranks = std::vector<std::size_t>;

  void choose_sizes(Random& random);
  void choose_quantization(Random& random);
  void lay_out();
  template <class Lent>
  Lent lend(Words words);
  Pending start_collective();
  Outcome finish_collective();
  Outcome finish_transfer();
  void check_error() const;
  /// Returns a digest of the ranges.
  [[nodiscard]] std::uint64_t check_ranges(const Report& report) const;
  void check_output(const Ranks& contributors, std::uint32_t attempts) const;
  void expect(std::string_view what, Words actual, const Ranks& sources, std::size_t offset,
              bool reduced = false, double tolerance = 0) const;
  [[nodiscard]] double error_limit(const Ranks& sources) const;
  void fill(Words words, std::size_t rank, std::size_t offset) const;
  [[noreturn]] void refute(std::string_view what) const;

  [[nodiscard]] Ranks ranks_of(const std::vector<Peer>& peers) const;
  [[nodiscard]] std::size_t part(std::size_t from, std::size_t to) const;
  [[nodiscard]] std::size_t parts_before(std::size_t from, std::size_t to) const;
  [[nodiscard]] double scale_of(std::size_t rank) const;
  [[nodiscard]] bool resumes() const { return options_.on_peer_loss == OnPeerLoss::resume; }
  [[nodiscard]] bool quantizes() const;
  [[nodiscard]] bool collects() const;
  [[nodiscard]] bool spreads() const;
  [[nodiscard]] bool exchanges() const;
  [[nodiscard]] bool has_root() const;
  [[nodiscard]] bool reduces() const;

  Communicator& communicator_;
  std::uint64_t seed_;
  Members members_;
  std::size_t rank_;
  std::size_t size_;

  CallKind kind_;
  DataType type_ = DataType::uint32;
  Op op_ = Op::sum;
  std::size_t root_ = 0;  // For send and receive, the distance to the partners.
  bool in_place_ = false;
  bool from_any_ = false;
  CallOptions options_;
  std::size_t count_ = 0;
  std::vector<std::size_t> uneven_counts_;

  std::vector<std::uint32_t> memory_;
  std::vector<std::uint32_t> separate_output_;
  std::vector<float> residual_;
  Words input_;
  Words output_;
  std::optional<DeviceTwins> twins_;
  Error error_;
  std::optional<Pending> sent_;
  std::optional<Pending> pending_;
};

}  // namespace ferrule::soak
