// Sees everything, and throws a `Violation` when a guarantee is broken. judge_calls.cpp checks the
// outcomes of calls; judge_peers.cpp checks who is put out, and how long things take.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>

#include "tests/simulator/model_call.h"

namespace ferrule::simulator {

struct EpochRecord;

/// All that has happened in one lineage of a group.
struct History {
  /// The peers that had one outcome while in one epoch.
  struct Outcome {
    std::uint64_t fingerprint = 0;  ///< 0 for a failure.
    const EpochRecord* epoch = nullptr;
    bool final = false;  ///< It must stand even if these peers are lost.
    std::vector<PeerId> peers{};
  };

  /// One place in the order of calls.
  struct Position {
    std::uint64_t oldest_belief = UINT64_MAX;
    std::uint64_t newest_belief = 0;
    bool deviant = false;
    TimePoint earliest_deadline = never;
    TimePoint last_made{};
    std::vector<Outcome> outcomes;
    std::map<PeerId, std::uint64_t> inputs;  ///< Of a call that resumes.
  };

  std::map<std::uint64_t, Position> positions;
  const EpochRecord* tip = nullptr;  ///< The latest epoch in which a call has committed.
  bool had_impasse = false;
  bool false_death = false;  ///< A master has removed a live peer as dead.
};

struct EpochRecord {
  /// What the members put into one call.
  struct Attempt {
    std::size_t contributions = 0;
    std::uint64_t result = 0;
  };

  EpochPtr epoch;
  EpochRecord* parent = nullptr;
  History* history = nullptr;
  const Process* issuer = nullptr;
  TimePoint issued_at{};
  TimePoint ended_at = never;  ///< When the first verdict on it was issued.
  std::map<std::uint64_t, Attempt> attempts{};
  bool committed = false;
  bool admitting = false;
  bool link_broken = false;
  bool contested = false;  ///< Its master may have forgotten the group, with no calm since then.
  std::set<PeerId> accused{};                ///< The ends of the links that failed in it.
  std::optional<std::uint64_t> timed_out{};  ///< The latest call that did.
  std::set<PeerId> leavers{};                ///< Those whose farewell was part of this verdict.
  TimePoint first_accused_at = never;
  std::vector<PeerId> moved_on{};  ///< Those who have adopted a verdict on this epoch.
  /// A fault hid the holder of an earlier verdict from its master. Neither verdict can be taken
  /// back, so the holders of one of them must go.
  bool has_hidden_rival = false;

  [[nodiscard]] bool descends_from(const EpochRecord& other) const;
};

struct Dossier {
  PeerId id = 0;
  const Process* process = nullptr;
  EpochRecord* epoch = nullptr;
  TimePoint confirmed_at = never;
  bool attached = false;
  bool leaving = false;
  bool aborted = false;
  bool gone = false;
  bool gone_in_silence = false;
  bool unreachable = false;  ///< It is an end of a pair that can never connect.
  bool never_calls = false;
  bool left_behind = false;  ///< A rival of its verdict dropped it while a fault hid it.

  std::uint64_t made = 0;
  std::vector<std::shared_ptr<ModelCall>> unfinished{};
  TimePoint last_progress{};
  TimePoint last_success{};
  TimePoint last_impasse{};  ///< Of a pair that it belongs to.

  TimePoint reported_at = never;
  /// The next call that it would have made, if it had none in flight when it reported.
  std::optional<std::uint64_t> idle_before{};
  std::optional<std::pair<TimePoint, EpochId>> last_heartbeat{};
};

class Judge {
 public:
  Judge(World& world, std::size_t hosts) : world_(world), troubled_until_(hosts) {}

  Dossier& enrol(const Process& process);

  // Faults, each with the time at which its direct effect ends. Only they excuse a loss or a delay.

  /// Peers on that host may be lost.
  void trouble_host(std::size_t host, TimePoint until);
  /// A master may have reason to suspect a rival, or may not learn who has died.
  void trouble_lines(TimePoint until);
  /// A master may also be out of everyone's reach.
  void trouble_master(TimePoint until);
  /// The links of the peers on those hosts are faulty, and nothing else is. If `provable`, every
  /// check shows it.
  void sicken(std::vector<bool> hosts, bool provable) {
    sick_hosts_ = std::move(hosts);
    provable_ = provable;
  }
  /// Calls may make no progress.
  void disturb(TimePoint until) { disturbed_until_ = std::max(disturbed_until_, until); }

  // Calls.
  void on_submit(Dossier& peer, const std::shared_ptr<ModelCall>& call);
  void on_start(Dossier& peer, ModelCall& call);
  void on_finish(Dossier& peer, const ModelCall& call, bool is_out);

  // Peers and masters.

  /// True for a verdict that is new. `presumed_dead` are alive, but that master cannot know it.
  bool on_verdict(const Process& master, const EpochPtr& epoch,
                  const std::set<PeerId>& presumed_dead);
  void check_reasons(const Epoch& epoch, const Status& status);
  void on_adopt(Dossier& peer, const Epoch& epoch);
  void on_peer_message(Dossier& peer, const Message& message);
  void on_master_message(Dossier& peer, const Message& message);
  void on_out(Dossier& peer, const Error& error);
  void on_death(Dossier& peer, bool noticed);
  /// Looks for what takes too long.
  void patrol();

 private:
  template <class... Args>
  [[noreturn]] static void fail(std::string_view rule, fmt::format_string<Args...> format,
                                Args&&... args) {
    throw Violation(fmt::format("{}: {}", rule, fmt::format(format, std::forward<Args>(args)...)));
  }

  void note_position(const Dossier& peer, const ModelCall& call);
  std::uint64_t check_success(Dossier& peer, const ModelCall& call);
  std::uint64_t check_ranges(const Dossier& peer, const ModelCall& call);
  void check_failure(const Dossier& peer, const ModelCall& call);
  void check_agreement(const Dossier& peer, const ModelCall& call, std::uint64_t fingerprint);
  void check_one_leader(const EpochRecord& record);
  void check_deadline(const Dossier& peer, const ModelCall& call) const;

  void on_report(Dossier& peer, const EpochReport& report);
  void check_laggards(const EpochRecord& record) const;
  void check_progress(const Dossier& peer) const;
  [[nodiscard]] bool may_be_evicted(const Dossier& peer) const;
  [[nodiscard]] bool has_bad_links(const Dossier& peer) const;
  void check_topology(const Epoch& epoch) const;
  void check_impasse(const EpochRecord& record) const;
  [[nodiscard]] bool may_give_up(const Dossier& peer) const;
  [[nodiscard]] bool quorum_in_doubt(const EpochRecord& record, bool confirmed,
                                     TimePoint since) const;
  [[nodiscard]] bool may_be_contested(const EpochRecord& record) const;
  [[nodiscard]] bool troubled(const Dossier& peer, TimePoint since) const;
  [[nodiscard]] const Dossier& dossier(PeerId peer) const { return peers_[peer - 1]; }

  World& world_;
  std::deque<Dossier> peers_;
  std::map<EpochId, EpochRecord> epochs_;
  std::map<std::uint64_t, History> histories_;
  std::vector<std::optional<TimePoint>> troubled_until_;
  std::optional<TimePoint> master_troubled_until_;
  std::vector<bool> sick_hosts_;
  bool provable_ = false;
  bool steady_lines_ = true;
  TimePoint disturbed_until_{};
};

}  // namespace ferrule::simulator
