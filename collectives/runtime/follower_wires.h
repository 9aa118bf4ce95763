// The wires of one follower: it opens one to each of its sources, and takes those of its askers.
//
// Either end may be behind NAT. So a subscriber dials its source, then summons that through the
// master to dial back, and at last meets it at the master's relay. The first wire to open stays.
#pragma once

#include <list>
#include <map>

#include "collectives/runtime/follower_wire.h"
#include "collectives/runtime/peer_listener.h"

namespace ferrule::publishing {

class Wires {
 public:
  struct Callbacks {
    /// False closes the wire.
    std::function<bool(WireId, const Frame&, bool from_source)> on_frame;
    std::function<void(WireId)> on_closed;
    /// A source's state may have changed, or a wire may have room.
    std::function<void()> on_change;
    std::function<void(const Summons&)> summon;
  };

  Wires(Reactor& reactor, SecretPtr secret, PeerId self, Duration timeout, Callbacks callbacks);

  [[nodiscard]] PeerListener& listener() { return listener_; }
  /// `relay_key` is 0 if that master has no relay.
  void set_master(const Address& address, std::uint64_t relay_key);
  void on_summons(const Summons& summons);
  /// While the flag is set, it serves only a trickle.
  void give_way_to(std::shared_ptr<const std::atomic<bool>> flag);

  // As in `FollowerIo`.
  void keep_sources(std::span<const Contact> sources);
  [[nodiscard]] SourceState state_of(PeerId source) const;
  void send(WireId wire, const Frame& frame);
  bool has_room(WireId wire);

 private:
  /// The `tag` of a hello.
  enum class Opening : std::uint8_t { dialler_asks, dialler_serves, through_relay };

  struct End {
    std::unique_ptr<Wire> wire;
    PeerId source = 0;  ///< 0 if this end serves.
    bool is_relayed = false;
  };

  struct Source {
    Contact contact;
    WireId wire = 0;
    std::size_t ticks = 0;  ///< Since the last dial began.
    bool is_new = true;
  };

  void dial(const Route& route, PeerId other, Opening opening);
  [[nodiscard]] Route route_to(const Contact& contact) const;
  void on_greeting(Greeting greeting);
  void add(Connection connection, PeerId source, bool is_relayed);
  void on_frame(WireId wire, const Frame& frame);
  void on_sent();
  void close(WireId wire);
  void tick();
  void give_way();
  void reach_for(Source& source);

  struct Dial {
    std::optional<Dialer> dialer;
    TimePoint deadline;
  };

  Reactor& reactor_;
  SecretPtr secret_;
  PeerId self_;
  std::size_t timeout_ticks_;
  Callbacks callbacks_;
  Address master_;
  std::uint64_t relay_key_ = 0;
  std::shared_ptr<const std::atomic<bool>> busy_;
  TimePoint last_room_;
  TimePoint last_unheld_;
  WireId last_wire_ = 0;
  std::map<WireId, End> ends_;
  std::map<PeerId, Source> sources_;
  std::list<Dial> dials_;
  PeerListener listener_;
  Timer ticker_;
  Timer room_timer_;
  Timer way_timer_;
};

}  // namespace ferrule::publishing
