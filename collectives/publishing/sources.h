// Whom a subscriber asks. It takes the first of the master's list that answers, which keeps it in
// the chain. Within one edition it stays with that source, since leaving may cost the last copy of
// an edition that is outdated.
//
// A slow subscriber would hold up all that follow it, and nobody can tell from a distance which end
// of a link is the slow one. So during a long download the subscriber now and then asks a *rival*
// from further up as well, and goes over to it if that is clearly faster.
#pragma once

#include <map>
#include <set>

#include "collectives/publishing/follower_io.h"

namespace ferrule::publishing {

class Sources {
 public:
  struct Choice {
    WireId source = 0;
    WireId rival = 0;
    bool is_exhausted = false;  ///< None is left to ask, or to wait for.
    /// The last resort of the master's list, while no wire to it is open.
    const Contact* out_of_reach = nullptr;
  };

  explicit Sources(FollowerIo& io) : io_(io) {}

  void list(const Bulletin& bulletin);
  /// A download begins, where there was none.
  void begin(TimePoint now);
  /// The next choices go by the list alone.
  void forget_choices() { chosen_.clear(); }
  void on_progress(bool from_rival, std::size_t bytes);
  /// Begins and ends trials, and returns when it must be called again.
  TimePoint advance(std::size_t missing_bytes, TimePoint now);
  /// Leaves out the wires that are `lacking`.
  Choice choose(std::uint32_t shard, const std::set<WireId>& lacking);

 private:
  [[nodiscard]] Duration trial_time() const;
  void end_trial(double seconds, TimePoint now);

  FollowerIo& io_;
  std::vector<Contact> neighbours_;
  std::vector<Contact> publishers_;
  std::map<std::uint64_t, TimePoint> beaten_until_;
  std::map<std::uint32_t, WireId> chosen_;  // By shard.

  // Periods without a rival, and trials, take turns.
  bool in_trial_ = false;
  TimePoint began_;
  TimePoint ends_;
  Duration pause_{};
  std::size_t lost_trials_ = 0;
  double source_bytes_ = 0;
  double rival_bytes_ = 0;
  double chunk_bytes_ = 0;       // The most that has come at once.
  double bytes_per_second_ = 0;  // In the period before the trial.
  std::set<std::uint64_t> challenged_;
  std::set<std::uint64_t> rivals_;
};

}  // namespace ferrule::publishing
