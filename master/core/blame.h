// What a group does about links that keep failing. No I/O.
//
// A failed link has two ends, and does not say which is at fault. So when links fail twice in a
// short time, the verdict waits for an *inquiry*: the two ends and a few other members each check
// a fresh connection to all the rest. Only that evidence can cost a member its place. A pair that
// has another way between them is told to take it. If nothing helps, the calls fail and all stay.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "engine/base/clock.h"
#include "master/core/evidence.h"
#include "master/core/settlement.h"

namespace ferrule {

/// Why each rank that is not in the next epoch is out.
using Departures = std::map<int, std::string>;

class Blame {
 public:
  /// Carries the evictions out if a quorum remains, and says whether it did.
  using Evict = std::function<bool(const Departures&)>;

  /// Takes the reports of all members of an epoch that was frozen at `frozen_at`. The calls
  /// before `first_call` have committed. Returns the inquiry to send to its ranks, if one is due.
  std::optional<Inquiry> hear(const Epoch& epoch, std::span<const Reporter> reporters,
                              std::uint64_t first_call, TimePoint frozen_at, TimePoint now);
  [[nodiscard]] bool has_heard() const { return hearing_.has_value(); }
  void on_findings(int rank, Findings findings);

  /// The verdict waits until then, which is at most a `peer_timeout` after the freeze.
  [[nodiscard]] TimePoint ready_at() const;
  /// Decides on what it has heard: evicts, or changes the bypasses or the impasse of `next`.
  void rule(const Epoch& epoch, const Evict& evict, Epoch& next, TimePoint now);
  void begin_epoch(TimePoint now) {
    hearing_.reset();
    epoch_began_ = now;
  }

 private:
  struct FailedLink {
    int accuser;
    int accused;
    std::string story;
    bool confirmed = false;  ///< It has failed its check too.
  };

  /// The case of the current epoch.
  struct Hearing {
    std::vector<FailedLink> links{};
    Duration timeout{};        ///< The shortest `peer_timeout` among the members.
    bool uninitiated = false;  ///< No call has committed in this epoch.
    bool founding = false;     ///< Nor in any before it.
    bool stalled = false;      ///< It was fruitless for a whole timeout.
    TimePoint paused_until{};
    TimePoint checks_expire{};
    TimePoint findings_due{};
    std::vector<std::uint32_t> ranks{};  ///< Of the inquiry, if there is one.
    std::map<int, Findings> findings{};
  };

  Inquiry open_inquiry(const Epoch& epoch, TimePoint now);
  [[nodiscard]] std::optional<Evidence> evidence(const Epoch& epoch) const;
  [[nodiscard]] bool is_newcomer(const Epoch& epoch, int rank) const;
  [[nodiscard]] Departures culprits(const Epoch& epoch, const Evidence& evidence) const;
  bool gives_second_chance(const Epoch& epoch, const Departures& proven, TimePoint now);
  [[nodiscard]] Departures newcomers(const Epoch& epoch,
                                     const std::optional<Evidence>& evidence) const;
  [[nodiscard]] Departures common_end(const Epoch& epoch,
                                      const std::optional<Evidence>& evidence) const;
  bool lay_bypasses(const Epoch& epoch, const Evidence& evidence, Epoch& next) const;
  bool turn_to_master(const Epoch& epoch, Epoch& next) const;

  /// Epochs in a row that a link ended before anything had got through.
  struct Streak {
    int epochs = 0;
    int inquiries = 0;
    TimePoint since{};
    /// The dialler, the listener and the member that relayed, or 0, as they were at the time.
    std::set<std::array<PeerId, 3>> links{};
  };

  std::optional<Hearing> hearing_;
  std::optional<TimePoint> last_ruling_;
  TimePoint epoch_began_;
  Streak streak_;
  std::set<PeerId> warned_;  ///< Those whose second chance is running.
};

}  // namespace ferrule
