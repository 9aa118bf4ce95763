// The master's view of one group: who is still there, when an epoch ends, and who is in the next.
// It does no I/O. docs/protocol.md gives the rules and the reasons for them.
#pragma once

#include <ferrule/master.h>

#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/base/clock.h"
#include "master/control/messages.h"
#include "master/core/blame.h"
#include "master/ring/ring_survey.h"
#include "master/topology/atlas.h"

namespace ferrule {

using ConnectionId = std::uint64_t;

/// What a group needs from the run around it.
class GroupIo {
 public:
  virtual void send(ConnectionId connection, const Message& message) = 0;
  /// The member of that rank is out. `connection` is 0 if it has none.
  virtual void dismiss(const Epoch& epoch, int rank, ConnectionId connection,
                       const std::string& reason) = 0;
  /// Takes the peers that wait for this group, in the order of their ranks. They attach once
  /// they are in its epoch.
  virtual std::vector<Member> newcomers(const std::string& group) = 0;
  virtual std::uint64_t draw_id() = 0;
  /// For an `Atlas`: the first of many ids that no other trial has.
  virtual std::uint64_t reserve_trial_ids() = 0;

 protected:
  ~GroupIo() = default;
};

class Group {
 public:
  /// `inherited` says that the epoch came from a peer, and not from this master.
  Group(GroupIo& io, EpochPtr epoch, bool inherited, const MasterOptions& options, TimePoint now);

  [[nodiscard]] const Epoch& epoch() const { return *epoch_; }
  [[nodiscard]] bool confirmed() const { return confirmed_; }
  [[nodiscard]] bool has_seat(PeerId peer) const { return ranks_.contains(peer); }

  /// Whether the peer is a member that is in this epoch, or lacks only its verdict.
  [[nodiscard]] bool expects(const Attach& attach) const;
  /// Needs `expects`, and that the peer has no other connection.
  void attach(ConnectionId connection, const Attach& attach, TimePoint now);

  // These need `has_seat`.
  void on_heartbeat(PeerId peer, const Heartbeat& heartbeat, TimePoint now);
  void on_report(PeerId peer, EpochReport report, TimePoint now);
  void on_findings(PeerId peer, Findings findings);
  void on_knock(PeerId peer, Knock knock);
  void on_disconnect(PeerId peer, bool detached, TimePoint now);
  void on_survey(PeerId peer, Survey row) { survey_.add(*epoch_, ranks_.at(peer), std::move(row)); }

  [[nodiscard]] RingSurvey& survey() { return survey_; }
  [[nodiscard]] Atlas& atlas() { return atlas_; }

  /// Ends the epoch if it is due and can be done. Returns when to come again.
  TimePoint advance(TimePoint now);
  /// Whether enough members have been heard lately for a verdict.
  [[nodiscard]] bool lively_quorum(TimePoint now) const;
  /// Nobody is left that this master can hear.
  [[nodiscard]] bool deserted(TimePoint now) const;
  /// Whether every member is known to have left or died.
  [[nodiscard]] bool finished() const;
  /// Dismisses the members that are leaving, and returns the connections of the rest.
  std::vector<ConnectionId> dissolve();

  /// Sends it to the members if it is news.
  void publish(const HeartbeatReply& reply);
  void describe(Status& status, TimePoint now) const;

 private:
  struct Seat {
    ConnectionId connection = 0;
    bool dead = false;  ///< Its connection ended while it was being heard, and without a Detach.
    TimePoint heard;
    TimePoint answered;  ///< When we answered its last heartbeat.
    TimePoint reached;  ///< And the one before, whose answer it waited for before it sent the last.
    TimePoint overdue_at;
    std::uint64_t attempt = 0;
    bool acknowledged = false;
    std::optional<EpochReport> report;
    std::string last_call;
    std::uint32_t in_call_percent = 0;
    std::vector<LinkLoad> links{};
    std::optional<std::uint64_t> step{};
    std::optional<DownloadReport> download{};
    std::string new_address{};  ///< Empty unless it has moved from the one in the epoch.

    [[nodiscard]] bool leaving() const {
      return report && report->cause == EpochReport::Cause::leave;
    }
    [[nodiscard]] bool gone() const { return dead || leaving(); }
  };

  void begin(EpochPtr epoch, std::vector<Seat> seats, TimePoint now);
  static Seat empty_seat(const Member& member, TimePoint now);
  void hear(int rank, TimePoint now);
  void grant_grace(TimePoint now);
  void acknowledge(Seat& seat);
  [[nodiscard]] bool heard_lately(int rank, TimePoint now) const;
  [[nodiscard]] bool in_touch(int rank, TimePoint now) const;
  [[nodiscard]] bool lively(int rank, TimePoint now) const;
  [[nodiscard]] bool only_newcomers_remain() const;
  [[nodiscard]] std::vector<Electorate> electorates() const;
  template <class Predicate>
  [[nodiscard]] bool has_quorum(Predicate is_present) const;
  void freeze(TimePoint now);
  TimePoint decide(TimePoint now);
  bool evict_if_quorum_remains(Departures& departures, const Departures& more) const;
  void replace_epoch(Epoch next, const Departures& departures, bool admit, TimePoint now);

  GroupIo& io_;
  bool allow_minority_;
  bool master_relays_;
  RingSurvey survey_;
  Atlas atlas_;
  EpochPtr epoch_;
  std::vector<Seat> seats_;
  std::unordered_map<PeerId, int> ranks_;
  std::size_t acknowledgements_ = 0;
  bool confirmed_ = false;
  bool frozen_ = false;
  TimePoint frozen_at_;
  /// Another master may believe that it leads this group, so half the members are not enough.
  bool contested_;
  TimePoint unsettled_at_;
  Blame blame_;
  HeartbeatReply published_;
};

}  // namespace ferrule
