// A collective call on one 64-bit word, in place of `CollectiveCall`. One that resumes has several.
#pragma once

#include "collectives/protocol/call.h"
#include "engine/base/diagnostics.h"
#include "tests/simulator/world.h"

namespace ferrule::simulator {

enum class Collective : std::uint8_t { all_reduce, broadcast, reduce, barrier, poll };

/// What the peers of one call must agree on.
struct Arguments {
  enum class Purpose : std::uint8_t { user, poll_newcomers, admit, welcome };

  Collective collective = Collective::barrier;
  Purpose purpose = Purpose::user;
  bool retry = true;
  bool large = false;  ///< An all-reduce that is too large to commit early.
  bool ring = false;
  bool restore = true;
  std::uint64_t root = 0;  ///< Modulo the number of members that the caller believes in.
  bool resume = false;
  bool small_broadcast = false;  ///< It runs as a sum, to which only the root adds anything.
};

struct ModelCall final : Call {
  Terms prepare(const Epoch& epoch) override {
    root = policy.root_in(epoch);
    digest = 0;
    for (const int field :
         {static_cast<int>(arguments.collective), static_cast<int>(arguments.purpose), root,
          int{arguments.retry}, int{arguments.large}, int{arguments.ring}, int{arguments.resume},
          int{arguments.small_broadcast}}) {
      digest = mix(digest, field);
    }
    return Terms{digest, early()};
  }

  void start() override { on_start(*this); }

  [[nodiscard]] std::string_view name() const override {
    constexpr std::string_view collectives[] = {"all_reduce", "broadcast", "reduce", "barrier",
                                                "count_waiting"};
    constexpr std::string_view purposes[] = {"", "poll", "admit", "welcome"};
    return arguments.purpose == Arguments::Purpose::user
               ? collectives[static_cast<std::size_t>(arguments.collective)]
               : purposes[static_cast<std::size_t>(arguments.purpose)];
  }
  [[nodiscard]] std::string describe() const override { return std::string(name()); }
  [[nodiscard]] std::span<std::byte> result() const override {
    const std::size_t words = arguments.collective == Collective::barrier ? 0 : 1;
    return std::as_writable_bytes(std::span(&buffer, words));
  }
  void finish(Result<void> result, const EpochPtr& epoch) override {
    outcome = std::move(result);
    learned = epoch;
    on_finish(*this);
  }

  [[nodiscard]] bool has_root() const {
    return arguments.collective == Collective::broadcast ||
           arguments.collective == Collective::reduce;
  }
  [[nodiscard]] bool early() const {
    return arguments.small_broadcast || (!has_root() && !arguments.large);
  }

  static constexpr std::size_t resumable_words = 6;
  /// The input of a call that resumes follows from `input`.
  static std::uint64_t input_word(std::uint64_t input, std::size_t index) {
    return mix(input, index);
  }
  void make_resumable() {
    policy.on_peer_loss = OnPeerLoss::resume;
    resumption.emplace();
    for (std::size_t index = 0; index < resumable_words; ++index) {
      words.push_back(input_word(input, index));
    }
  }

  /// A poll is two halves, each reduced by `max`. The rest are sums.
  [[nodiscard]] std::uint64_t combine(std::uint64_t a, std::uint64_t b) const {
    if (arguments.collective != Collective::poll) return a + b;
    return std::max(a >> 32, b >> 32) << 32 | std::max(a & UINT32_MAX, b & UINT32_MAX);
  }

  // From the trainer.
  Arguments arguments;
  EpochPtr believed;
  bool deviant = false;  ///< Made wrongly on purpose.
  std::uint64_t input = 0;
  std::function<void(ModelCall&)> on_start;
  std::function<void(ModelCall&)> on_finish;

  std::uint64_t position = 0;  ///< The judge's own count, which the ledger's must equal.

  // From its attempts.
  mutable std::uint64_t buffer = 0;  ///< Input and output: all calls are in place.
  std::vector<std::uint64_t> words;  ///< In its place, if the call resumes.
  int root = 0;
  std::uint64_t digest = 0;
  int attempts = 0;
  bool held = false;

  std::optional<Result<void>> outcome;
  EpochPtr learned;
};

}  // namespace ferrule::simulator
