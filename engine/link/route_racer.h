// Opens the TCP connections to one other peer, by whichever route leads there.
#pragma once

#include <list>
#include <vector>

#include "engine/net/dialer.h"
#include "engine/stream/gauge.h"

namespace ferrule {

/// Has the master tell the other peer to come to that relay with that ticket. Without a ticket, it
/// tells it to open the link. It calls nothing back.
using KnockByMaster = std::function<void(std::uint64_t relay, std::uint32_t ticket)>;

/// The route on which two peers that cannot be dialled meet at a relay. Its id is 0 for the master.
Route meeting_at(std::string address, std::uint64_t epoch, std::uint64_t relay,
                 std::uint32_t ticket = 0);

struct Routes {
  Route direct;          ///< It goes through a relay where the epoch says so.
  std::string backup{};  ///< Empty if there is none.
  std::vector<Route> relayed{};
  Duration head_start{};  ///< Of the direct route over the others.
  SecretPtr secret{};
  KnockByMaster knock{};
};

class RouteRacer {
 public:
  /// Neither is called from within a call to the racer.
  struct Callbacks {
    std::function<void(Connection, Path)> on_connection;
    /// No route gave a first connection. The cause is that of the direct one.
    std::function<void(const Error&)> on_failed;
  };

  RouteRacer(Reactor& reactor, Routes routes, Callbacks callbacks);

  /// Races the routes for one connection. Later ones on the primary path follow the winner.
  void open(bool with_head_start);
  /// After the first connection: sees to it that so many are being dialled on that path.
  void dial(Path path, std::size_t count);
  void stop();
  /// Stops, and takes these routes from now on.
  void reroute(Routes routes);

  [[nodiscard]] bool is_dialling() const { return !attempts_.empty(); }
  [[nodiscard]] bool relayed() const { return primary_.relay_request.has_value(); }
  [[nodiscard]] bool has_backup() const { return !routes_.backup.empty(); }

 private:
  struct Attempt {
    Route route;
    Path path;
    TimePoint started;
    std::optional<Dialer> dialer{};
  };

  void start(const Route& route, Path path);
  void start_alternatives();
  void on_dialled(std::list<Attempt>::iterator attempt, Result<Connection> connection);

  Reactor& reactor_;
  Routes routes_;
  Callbacks callbacks_;
  Route primary_;
  bool racing_ = false;
  bool alternatives_started_ = false;
  Error direct_fault_;
  Timer head_start_;
  std::list<Attempt> attempts_;
};

}  // namespace ferrule
