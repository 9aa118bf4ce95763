// Takes connections on a listening socket, and hands on those that show the secret, if there is
// one, and then open with a hello frame.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "engine/loop/events.h"
#include "engine/net/connection.h"
#include "engine/net/frame.h"

namespace ferrule {

/// Past this many connections that have not yet said hello, the oldest is closed.
inline constexpr std::size_t max_silent_connections = 128;
/// The same for those that have shown the secret, so that strangers cannot push them out.
inline constexpr std::size_t max_vouched_connections = 4096;
inline constexpr Duration hello_timeout = std::chrono::seconds(10);

struct Greeting {
  FrameHeader hello;  ///< Nothing after it has been read.
  Connection connection;
  Descriptor attached;  ///< What came with the hello, on a Unix socket.
};

/// Counts it and resets its connection. A bundle dials again after a reset, where an orderly close
/// would end its link.
void refuse_corrupt(Reactor& reactor, const Greeting& greeting);

class Acceptor {
 public:
  using Callback = std::function<void(Greeting)>;

  Acceptor(Reactor& reactor, Descriptor listener, SecretPtr secret, Callback callback);

  [[nodiscard]] Address address() const { return local_address(listener_); }
  /// Treats a connection that came some other way as one that it has accepted.
  void adopt(Descriptor socket);

 private:
  struct Stranger {
    Greeting greeting;
    std::size_t received = 0;
    bool vouched = false;
    bool shaken = false;  ///< The handshake, if any, is over.
    TimePoint deadline;
    std::unique_ptr<Watch> watch;
  };
  using Position = std::list<Stranger>::iterator;

  void accept();
  void on_ready(Position stranger);
  void shake_hands(Position stranger);
  void read(Position stranger);
  void drop(Position stranger);
  void on_timer();

  Reactor& reactor_;
  Descriptor listener_;
  SecretPtr secret_;
  Callback callback_;
  Watch watch_;
  Timer timer_;
  std::list<Stranger> strangers_;
  std::list<Stranger> vouched_;
};

}  // namespace ferrule
