// A client's way to the master: resolves its name anew for each connection, off the reactor, and
// races its addresses, each with a head start over the next.
//
// While an open line is stalled, the race runs again beside it. If the same master answers there
// first, the line moves over. That mends a lost path, a new address and a NAT that has forgotten
// us.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/net/dialer.h"
#include "master/control/message_stream.h"

namespace ferrule {

/// After `connect`, `on_closed` comes exactly once, and before it `on_open` if a master answered.
/// `on_open` comes again if the line fails over. Neither comes from within `connect`, or after
/// `disconnect`.
class MasterLine {
 public:
  struct Callbacks {
    std::function<void(const Address& local)> on_open;
    std::function<void(Message)> on_message;
    std::function<void(const Error&)> on_closed;
  };

  /// Each address gets `patience` to answer. A wildcard address stands for this host.
  MasterLine(Reactor& reactor, Endpoint master, SecretPtr secret, Duration patience,
             Callbacks callbacks);
  MasterLine(const MasterLine&) = delete;
  MasterLine& operator=(const MasterLine&) = delete;
  ~MasterLine() { disconnect(); }

  void connect();
  void disconnect();
  void send(const Message& message);
  /// The line counts as stalled if no message comes within that time. A connection that has brought
  /// none yet never does: it may be busy with a large one, which would only start again.
  void expect_answer(Duration within);
  /// Further `ip:port`s of the master, for all later races.
  void set_backups(std::span<const std::string> addresses);

  /// Why the line is not open: what `connect` is waiting for, or else why the line last closed.
  [[nodiscard]] Error obstacle() const;

  // From `on_open` on, for as long as the line is open.

  /// The address at which the line reached the master.
  [[nodiscard]] Address remote() const { return remote_; }
  /// The wildcard address that the master listens on, with port 0. Empty if it listens on another.
  [[nodiscard]] std::optional<Address> master_wildcard() const;

 private:
  /// Shared with the resolvers' threads, which cannot be cancelled and may outlive the reactor.
  struct Lookup {
    std::mutex mutex;
    bool wanted = true;
    int resolvers = 0;  ///< Those that have not ended.
  };

  /// One address in the race, which a master's hello wins.
  struct Attempt {
    Address address;
    TimePoint deadline = never;  ///< Set only while it runs.
    std::uint64_t serial = 0;    ///< Of its stream.
    std::unique_ptr<Dialer> dialer{};
    std::unique_ptr<MessageStream> stream{};
    std::optional<Error> failure{};
  };

  void look_up();
  void drop_lookup();
  void on_resolved(const Result<std::vector<Address>>& addresses);
  void on_timer();
  void begin_race();
  void race();
  void dial(std::size_t index);
  void on_dialled(std::size_t index, Result<Connection> connection);
  void on_hello(std::size_t index, const Address& local);
  void on_message(Message message);
  void on_failed(std::size_t index, const Error& cause);
  [[nodiscard]] Error describe_race() const;
  [[nodiscard]] Duration patience() const { return stream_ ? stall_ : patience_; }
  void close(const Error& cause);

  Reactor& reactor_;
  Endpoint master_;
  SecretPtr secret_;
  Duration patience_;
  Callbacks callbacks_;
  Timer timer_;
  std::shared_ptr<Lookup> lookup_;
  std::vector<Address> resolved_;
  std::vector<Address> backups_;
  std::vector<Attempt> attempts_;
  std::size_t begun_ = 0;  // The attempts begin in their order.
  TimePoint next_begins_;
  TimePoint redial_until_;
  TimePoint connecting_since_;
  std::optional<Error> last_cause_;
  Address remote_;
  Duration stall_{};
  bool has_brought_message_ = false;
  std::uint64_t last_serial_ = 0;
  std::uint64_t serial_ = 0;  // Of `stream_`.
  std::unique_ptr<MessageStream> stream_;
};

}  // namespace ferrule
