// The wires between followers: ordered, with latency, shared bandwidth and bounded room.
#pragma once

#include <deque>
#include <map>

#include "collectives/publishing/follower_io.h"
#include "tests/simulator/world.h"

namespace ferrule::simulator {

using publishing::WireId;

/// One direction of a host's or a site's link, which all wires through it share.
struct Bottleneck {
  double bytes_per_second = 0;
  TimePoint free_at{};
  std::size_t carried_bytes = 0;  ///< Of chunks and patches.
};

/// A process at the end of wires.
class Station : public Process {
 public:
  /// The first that an asker hears of a wire is a ping.
  virtual void on_frame(WireId wire, const publishing::Frame& frame) = 0;
  virtual void on_wire_closed(WireId wire) = 0;
  /// One of its wires may have room at that time.
  virtual void wake_by(TimePoint time) = 0;

  std::uint64_t id = 0;
  Place place;
  Bottleneck uplink;
  Bottleneck downlink;

 protected:
  ~Station() = default;
};

class FollowerNetwork {
 public:
  struct Wire {
    struct End {
      Station* station = nullptr;
      bool is_open = true;
      // Of the frames that it sends.
      Pipe pipe{};
      TimePoint last_leaves_at{};
      TimePoint room_at{};
      std::size_t unread = 0;
    };

    End asker;
    End source;
    bool is_relayed = false;
    bool is_reset = false;
  };

  explicit FollowerNetwork(World& world) : world_(world) {}

  /// Ids count from 1, in the order of these calls.
  void add(Station& station);
  [[nodiscard]] Station& station(std::uint64_t id) const { return *stations_.at(id - 1); }
  [[nodiscard]] const Wire& wire(WireId id) const { return wires_[id - 1]; }

  /// The source accepts it, and pings.
  WireId open(Station& asker, Station& source, bool is_relayed);
  void send(WireId wire, const Station& from, publishing::Frame frame);
  bool has_room(WireId wire, Station& from);
  /// The other end learns of it behind the frames that are on their way.
  void close(WireId wire, const Station& from);
  /// Breaks one of the open wires, and loses what is on it.
  void reset_any();

  std::map<std::size_t, Bottleneck> site_inlets;
  /// So many manifests, chunks or patches will arrive with a wrong bit.
  std::size_t corruptions = 0;

 private:
  /// The sender's end is first.
  std::pair<Wire::End&, Wire::End&> ends_of(WireId wire, const Station& from);
  TimePoint transmit(Station& from, Station& to, const publishing::Frame& frame);
  void corrupt(publishing::Frame& frame);
  void deliver(WireId wire, const Station& from, const publishing::Frame& frame);
  void tell_closed(WireId wire, Wire::End& end, TimePoint time);

  World& world_;
  std::vector<Station*> stations_;
  std::deque<Wire> wires_;
};

}  // namespace ferrule::simulator
