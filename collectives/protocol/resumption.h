// What an all-reduce with `OnPeerLoss::resume` remembers from one attempt to the next. No I/O.
//
// Such a call overwrites its input only with final values, a whole slice at a time. So on each peer
// every element is either finished or intact. A verdict keeps all that some survivor has finished.
// The rest is intact on all of them, and is reduced again.
#pragma once

#include <span>
#include <vector>

#include "master/control/messages.h"

namespace ferrule {

class Resumption {
 public:
  /// Elements that were reduced among the members of one epoch.
  struct Origin : Range {
    EpochPtr epoch;
  };

  /// An attempt begins, which reduces all that is not kept of that many elements.
  void begin_attempt(std::uint64_t count, const EpochPtr& epoch);
  /// The attempt has stopped. The ranges may be in any order, and may overlap earlier ones.
  void add_finished(std::span<const Range> ranges);

  /// Whether a verdict keeps all that this peer has finished, asks it for no more than that, and
  /// names only holders that are members.
  [[nodiscard]] bool agrees_with(std::span<const KeptRange> kept, const Epoch& verdict,
                                 PeerId self) const;
  void keep(std::span<const KeptRange> kept);

  /// What has its final value on this peer.
  [[nodiscard]] const std::vector<Range>& finished() const { return finished_; }
  /// What the latest verdict keeps.
  [[nodiscard]] std::span<const KeptRange> kept() const { return kept_; }
  [[nodiscard]] bool keeps(std::uint64_t element) const;
  /// Once an attempt has begun, they cover the result. Neighbours differ in their members. All
  /// survivors have the same, since these follow from the verdicts alone.
  [[nodiscard]] std::span<const Origin> origins() const { return origins_; }

 private:
  std::vector<Range> finished_;
  std::vector<KeptRange> kept_;
  std::vector<Origin> origins_;
};

}  // namespace ferrule
