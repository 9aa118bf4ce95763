// What the members do in one round of a sync. It is a pure function of their claims, which all
// have gathered, and of the network that they agreed on, so all decide alike.
#pragma once

#include <ferrule/state.h>

#include <span>
#include <type_traits>
#include <vector>

#include "simd/hash.h"

namespace ferrule {

/// How much a peer's word counts. A later enumerator beats an earlier one.
enum class Standing : std::uint8_t {
  joiner,        ///< It has not synced since it joined.
  synced_other,  ///< It has synced in this run, but only states with other tensors.
  synced,
};

/// What one peer says of its state. It crosses the wire as it is stored.
struct Claim {
  simd::Hash hash;  ///< Of the tensors that may not differ. Zero if `unhashed`.
  /// The hash of a few of their chunks. States whose samples differ are not the same.
  std::uint64_t sample = 0;
  std::uint64_t revision = 0;
  std::uint64_t newest_seen = 0;  ///< The revision that last won, as far as this peer knows.
  std::uint64_t layout_digest = 0;
  std::uint32_t layout_bytes = 0;
  std::uint32_t timeout_ms = 0;
  Standing standing = Standing::joiner;
  SyncStrategy strategy = SyncStrategy::popular;
  std::uint8_t valid = 0;
  std::uint8_t has_own_tensors = 0;  ///< Some may differ.
  std::uint8_t out_of_time = 0;
  std::uint8_t gave_up = 0;    ///< Its downloads fail although its donors live.
  std::uint8_t passes_on = 0;  ///< See `SyncSettings`.
  std::uint8_t unhashed = 0;   ///< It has put off hashing, so only `sample` describes its bytes.

  /// The standing with which it enters the election. A send-only peer counts as one that has
  /// synced.
  [[nodiscard]] Standing effective_standing() const {
    return strategy == SyncStrategy::send_only ? Standing::synced : standing;
  }
  [[nodiscard]] bool electable() const {
    return valid != 0 && strategy != SyncStrategy::receive_only;
  }
  /// Whether it is a donor once it is current.
  [[nodiscard]] bool sends() const {
    return strategy != SyncStrategy::receive_only || passes_on != 0;
  }
};
static_assert(std::has_unique_object_representations_v<Claim>);

/// Where the members are, by rank. It must give the same answers on all of them.
class SyncNetwork {
 public:
  [[nodiscard]] virtual std::uint32_t site_of(int rank) const = 0;
  [[nodiscard]] virtual bool is_relayed(int one, int other) const = 0;

 protected:
  ~SyncNetwork() = default;
};

inline constexpr std::size_t max_donors = 8;

struct Download {
  int receiver = 0;
  std::vector<int> donors{};  ///< None of them serves anybody else in this round.
  bool with_own_tensors = false;
  /// The receiver has the run's only other valid state, so it overwrites nothing until it has all.
  bool staged = false;
  /// One of the ends has yet to hash its state, so the chunks that plainly differ move first.
  bool head_start = false;
};

/// Peers that cannot be given the state.
struct Refusal {
  enum class Cause : std::uint8_t { layout, send_only, gave_up, timeout };

  Cause cause = Cause::layout;
  std::vector<int> ranks{};
  /// Otherwise they are joiners, and leave so that the members can go on.
  bool fails_for_all = false;
};

/// With a winner, and neither downloads nor a refusal, the sync is done.
struct Decision {
  int winner = -1;  ///< The lowest rank with the winning claim, or -1 if there is none.
  std::vector<Download> downloads{};
  Refusal refusal{};
  /// The peers whose samples leave the outcome open. If there are any, this round has no winner:
  /// they hash their states, and all gather again.
  std::vector<int> must_hash{};
};

/// Whether that peer has all that it needs of the winner's.
bool is_current(const Claim& claim, const Claim& winner);

/// Whether the run has this state from others than that peer.
bool is_new_to(const Claim& claim, const Claim& winner);

Decision decide(std::span<const Claim> claims, const SyncNetwork& network);

}  // namespace ferrule
