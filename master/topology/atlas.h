// Finds out where the peers that wait for a group are, before they are admitted. No I/O.
//
// A newcomer and one peer of each zone dial each other. That puts it in a zone, and shows whether
// it has a way to all the others. A peer on the host of one that is placed needs no dial at all.
#pragma once

#include <optional>
#include <span>

#include "engine/base/clock.h"
#include "master/topology/zone_map.h"

namespace ferrule {

class Atlas {
 public:
  /// A peer's connection to the master, or 0 while it has none.
  using Line = std::uint64_t;

  struct Arrival {
    const Member* peer;
    Line line;
  };

  struct Orders {
    std::vector<std::pair<Line, TrialDial>> dials{};
    std::vector<std::pair<Line, std::string>> refusals{};
    TimePoint next = never;
  };

  /// Its trials are numbered upward from `first_id`. A group that is yet to be founded has no
  /// epoch.
  Atlas(bool master_relays, std::uint64_t first_id, const Epoch* epoch = nullptr);

  /// Its newcomers must be ready.
  void begin_epoch(const Epoch& epoch);
  void set_line(PeerId member, Line line);
  void on_moved(const Member& member);
  void on_result(PeerId dialler, const TrialResult& result);
  /// Takes all who wait, in the order in which they came. After a refusal it must be called again
  /// at once, without that peer.
  Orders advance(std::span<const Arrival> waiting, std::size_t min_peers, TimePoint now);

  /// The waiting peers that can be admitted together, as of the last `advance`.
  [[nodiscard]] const std::set<PeerId>& ready() const { return ready_; }
  /// These are for an epoch of members and ready peers. The first says only who can dial whom, and
  /// the second also finds the sites and the levels.
  void write_zones(Epoch& epoch) const { zones_.write(epoch); }
  void chart(Epoch& epoch) const;

 private:
  /// A newcomer's dial to one other peer, and that peer's dial back.
  struct Contact {
    ZoneMap::Relation relation{};
    int unanswered = 2;
  };

  struct Peer {
    Member self;
    std::string door;  ///< Equal for the peers of one host that are dialled at one IP address.
    Line line = 0;
    bool is_member = false;
    std::map<PeerId, Contact> contacts{};  ///< Until it is placed.
    std::size_t trials = 0;                ///< Those under way in which it takes part.
    std::string fault{};                   ///< Of the last dial to it that failed.
    /// Set once it has been found without a way. It is then tried a second time.
    std::optional<TimePoint> second_try{};
  };

  struct Trial {
    PeerId newcomer;
    PeerId other;
    bool newcomer_dials;
    bool measures_rate;
  };

  void add(const Member& peer, Line line, bool is_member);
  void remove(PeerId peer);
  void close_door(PeerId peer);
  void cancel_trials(PeerId peer);
  void take_roll(std::span<const Arrival> waiting);
  void start_trial(const Trial& trial, Orders& orders);
  [[nodiscard]] bool is_free(PeerId peer) const;
  void start_contact(Peer& newcomer, PeerId other, Orders& orders);
  bool place_by_door(const Peer& newcomer);
  bool contact_zone(Peer& newcomer, ZoneMap::Id zone, std::span<const PeerId> tried,
                    std::size_t wanted, Orders& orders);
  bool split_zone(const Peer& newcomer, std::span<const PeerId> tried);
  /// False while it needs more trials.
  bool place(Peer& newcomer, Orders& orders);
  void measure_rate(const Peer& newcomer, const std::map<ZoneMap::Id, PeerId>& partners,
                    Orders& orders);
  /// Returns whether somebody is on trial.
  bool place_all(std::span<const Arrival> waiting, TimePoint now, Orders& orders);
  void find_ready();
  void turn_away(std::size_t min_peers, TimePoint now, Orders& orders);

  bool master_relays_;
  std::uint64_t last_id_;
  ZoneMap zones_;
  std::map<PeerId, Peer> peers_;
  std::multimap<std::string, PeerId> doors_;  // Of those that are placed.
  std::set<PeerId> waiting_;
  std::map<std::uint64_t, Trial> trials_;
  std::set<PeerId> ready_;
  std::map<ZoneMap::Id, ZoneMap::Id> stranded_;  // As `ZoneMap::stranded` gives it for `judged_`.
  std::optional<std::pair<std::set<ZoneMap::Id>, std::set<ZoneMap::Id>>> judged_;
  bool changed_ = true;
  TimePoint next_ = never;
};

}  // namespace ferrule
