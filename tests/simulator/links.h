// One peer's links, which behave as those of engine/link/link.h and
// collectives/runtime/peer_listener.h do: fresh for each epoch, opened on first use, dialled as the
// epoch says, and pinged while a call needs them.
#pragma once

#include <map>
#include <optional>

#include "engine/net/frame.h"
#include "master/control/messages.h"
#include "tests/simulator/world.h"

namespace ferrule::simulator {

class Links;

/// What the links of all peers share.
struct Fabric {
  /// Nothing passes between two peers.
  struct Break {
    PeerId one = 0;
    PeerId other = 0;     ///< 0 for all others.
    EpochId epoch = 0;    ///< 0 for ever.
    bool resets = false;  ///< A sender is told at once, and need not wait for silence.
  };

  /// Something that is wrong with the links of one peer, or with the network of its machine.
  struct Sickness {
    Counter kind;
    std::vector<bool> hosts;  ///< Those that have it. Each runs one peer.
    bool spares_own = false;  ///< The links among those hosts work, as within one machine.
    bool resets = false;      ///< As for a break.
  };

  std::vector<Links*> peers{nullptr};  ///< By id.
  std::vector<Break> breaks;
  std::optional<Sickness> sickness;
  const Process* relaying_master = nullptr;
};

class Links {
 public:
  struct Callbacks {
    std::function<void(int rank, const FrameHeader&, std::uint64_t payload)> on_frame;
    std::function<void(int rank, const char* cause)> on_failed;
    std::function<void(const Knock&)> send_knock;
  };

  static constexpr int checks_per_timeout = 4;

  Links(World& world, Fabric& fabric, Process& process, Callbacks callbacks);

  void begin_epoch(const EpochPtr& epoch, int rank);
  void end_epoch();
  /// Refuses connections from here on.
  void close();

  void send(int rank, const FrameHeader& header, std::uint64_t payload = 0);
  void check_alive();
  [[nodiscard]] bool has_unproven_link() const;
  /// Stands in for `LinkChecks`. Returns the findings, and how long they take.
  std::pair<Findings, Duration> check(const Inquiry& inquiry);
  /// Stands in for `TrialDials`, likewise.
  std::pair<TrialResult, Duration> try_dial(const TrialDial& trial);
  void on_knock(const Knock& knock);
  /// Breaks one link for the rest of the epoch. False if there can be none.
  bool break_one(bool resets);

 private:
  struct Packet {
    enum class Kind : std::uint8_t { knock, hello, frame, reset } kind;
    int rank = 0;  ///< The sender's.
    EpochId epoch = 0;
    FrameHeader header{};
    std::uint64_t payload = 0;
  };

  struct Link {
    bool connected = false;
    bool failed = false;
    bool stalled = false;  ///< A packet of ours was lost, and all later ones wait behind it.
    bool heard = false;    ///< Since the last check.
    bool proven = false;
    int silent_checks = 0;
    Pipe pipe{.is_link = true};
    std::vector<Packet> queued{};
  };

  enum class Fate : std::uint8_t { passes, stalls, resets };
  /// What is on the wire: whose connection it is, and what it carries.
  struct Traffic {
    PeerId dialler;
    PeerId listener;
    bool full_size;  ///< In packets that a black hole swallows.
    bool is_check;
  };

  Fate fate_of(const Traffic& traffic);
  Fate fate_along(const Way& way, bool full_size, bool is_check);
  Fate fate_of(int rank, const Packet& packet);
  [[nodiscard]] Links& links_of(int rank) const { return *fabric_.peers[epoch_->members[rank].id]; }
  /// Whether both ends dial its relay.
  [[nodiscard]] bool is_meeting(const Way& way) const;
  [[nodiscard]] bool knocks_by_master(int rank) const;
  [[nodiscard]] TimePoint free_at(const Links& other) const;
  Link& open(int rank);
  void connect(int rank, Link& link);
  void transmit(int rank, Link& link, Packet packet);
  void receive(const Packet& packet);
  void fail(int rank, Link& link, const char* cause);

  World& world_;
  Fabric& fabric_;
  Process& process_;
  Callbacks callbacks_;
  PeerId id_;
  bool closed_ = false;
  EpochPtr epoch_;
  int rank_ = 0;
  std::map<int, Link> links_;
  std::vector<Packet> early_;
};

}  // namespace ferrule::simulator
