// Where a peer takes its links: a TCP port on each path, and a Unix socket for peers of the same
// host.
#pragma once

#include <ferrule/options.h>

#include <deque>
#include <list>
#include <optional>

#include "engine/link/relay.h"
#include "engine/net/acceptor.h"
#include "master/control/messages.h"

namespace ferrule {

class PeerListener {
 public:
  /// `on_link` gets the hellos of the current epoch, whose `tag` is the rank of another member and
  /// whose terms name one of its channels. They are those of links and of checks. It also
  /// gets the hellos of trial dials and of followers, which belong to no epoch.
  PeerListener(Reactor& reactor, SecretPtr secret, Acceptor::Callback on_link);

  /// Listens beside `toward_master`, unless the options say where, and fills in how to reach us.
  /// `master_wildcard` is the address that the master listens on, if that stands for all.
  Result<void> open(const JoinOptions& options, const Address& toward_master,
                    const std::optional<Address>& master_wildcard, Member& self);
  /// Listens anew if the host no longer has the address that we listen on, and updates `self`.
  Result<void> follow(const JoinOptions& options, const Address& toward_master, Member& self);
  void close();
  [[nodiscard]] bool is_open() const { return tcp_.has_value(); }

  void begin_epoch(EpochPtr epoch, std::uint32_t channels);
  /// Goes to the relay that a knock of the current epoch names, and takes a connection there.
  void answer(const Knock& knock);
  /// Likewise for any meeting.
  void answer(Route route);

 private:
  void on_greeting(Greeting greeting);
  /// Returns the address to advertise.
  Result<std::string> listen(std::optional<Acceptor>& acceptor, const Address& where,
                             const std::string& advertise);

  Reactor& reactor_;
  SecretPtr secret_;
  Acceptor::Callback on_link_;
  PeerId self_ = 0;
  std::optional<Acceptor> tcp_;
  std::optional<Acceptor> backup_;
  std::optional<Acceptor> local_;
  EpochPtr epoch_;
  std::uint32_t channels_ = 0;
  /// From members that had the verdict before us.
  std::deque<Greeting> early_;
  Relay relay_;
  std::list<std::optional<Dialer>> answers_;
};

}  // namespace ferrule
