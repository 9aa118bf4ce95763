// The zones of one group: those of its members, and of the newcomers that have been placed.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "master/control/messages.h"

namespace ferrule {

class ZoneMap {
 public:
  /// A younger zone has a higher one.
  using Id = std::uint64_t;

  /// The classes of the round trips of a dial from one peer to a zone, and back. 0 if it failed.
  struct Relation {
    std::uint8_t out = 0;
    std::uint8_t in = 0;

    [[nodiscard]] bool is_far() const;
    [[nodiscard]] bool is_neighbourly() const { return out != 0 && in != 0 && !is_far(); }
  };

  struct Entry {
    std::vector<PeerId> peers{};
    bool advertises = false;
    std::map<Id, std::uint8_t> reach{};  ///< To every zone, as in `Zone`.
    std::uint64_t outer_bytes_per_second = 0;
    std::uint64_t inner_bytes_per_second = 0;
  };

  ZoneMap() = default;
  explicit ZoneMap(const Epoch& epoch);

  [[nodiscard]] const std::map<Id, Entry>& all() const { return zones_; }
  /// 0 if the peer has none.
  [[nodiscard]] Id zone_of(PeerId peer) const;
  [[nodiscard]] Relation between(Id from, Id to) const;

  /// Takes the peer's relation to every zone. It joins a zone whose relations are the same, or
  /// else founds one. Returns 0 if there is no room for that.
  Id place(const Member& peer, const std::map<Id, Relation>& relations);
  void join(PeerId peer, Id zone);
  /// Gives some peers of one zone a new one with the same relations. False if they are all that it
  /// has, or if there is no room.
  bool split(const std::set<PeerId>& leavers);
  /// For a peer that has a new address, which may well be behind NAT. It gets a zone of its own,
  /// which is dialled only by those that it cannot dial itself.
  void assume_closed(PeerId peer);
  /// A zone ends with its last peer.
  void remove(PeerId peer);
  void note_rate(Id one, Id other, std::uint64_t bytes_per_second);

  /// Those of the `waiting` zones that must stay out, so that any two of the rest have a way
  /// without the master. Each comes with a zone to which it has none.
  [[nodiscard]] std::map<Id, Id> stranded(const std::set<Id>& seated,
                                          const std::set<Id>& waiting) const;
  /// Fills in the zones of the epoch's members, which must all have one.
  void write(Epoch& epoch) const;

 private:
  std::map<Id, Entry> zones_;
  std::unordered_map<PeerId, Id> zone_of_;
  Id last_ = 0;
};

}  // namespace ferrule
