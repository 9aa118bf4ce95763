// Runs the production sync of several peers, one step at a time in a seeded order, on a model of
// their group. The model's collectives have the one outcome that the other scenarios prove.
//
// A sync blocks, so each peer has a thread. Only one of them runs at any time.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <thread>

#include "collectives/state/sync.h"

namespace ferrule::simulator {

class SyncWorld {
 public:
  struct Faults {
    int kills = 0;
    int corruptions = 0;
    bool deadline_passes = false;
  };

  class Peer final : SyncIo {
   public:
    Peer(SyncWorld& world, int id) : id(id), world_(world) {}

    const int id;
    std::unique_ptr<Tensors> tensors;
    SyncHistory history;
    SyncStrategy strategy = SyncStrategy::popular;
    bool passes_on = false;
    std::uint64_t admissions = 0;
    std::uint32_t site = 0;
    bool closed = false;  ///< The link between two closed peers is relayed.

    std::optional<Result<SyncReport>> outcome;
    bool killed = false;
    bool left = false;
    std::set<int> sources;          ///< The peers from which it has received a whole chunk.
    bool fetched_unhashed = false;  ///< One of those had claimed no hash in that round.
    int gathers = 0;
    std::vector<std::pair<std::uint64_t, std::uint64_t>> progress;  ///< Done and total.

   private:
    friend SyncWorld;

    struct Message {
      bool sending;
      std::span<std::byte> bytes;
      int partner;
      std::uint64_t round;
      TimePoint deadline;
      std::optional<Result<void>> outcome{};
    };

    /// A gather has a claim, and a broadcast bytes.
    struct Meeting {
      Claim claim{};
      std::span<std::byte> bytes{};
      int root = -1;
      std::optional<Result<std::vector<Claim>>> outcome{};
    };

    Result<std::vector<Claim>> gather(const Claim& own, Duration timeout) override;
    Result<void> broadcast(std::span<std::byte> bytes, int root, Duration timeout) override;
    void send(std::span<const std::byte> bytes, int to, TimePoint deadline) override;
    void receive(std::span<std::byte> bytes, int from, TimePoint deadline) override;
    Result<void> finish_oldest() override;
    void leave() override { left = true; }
    [[nodiscard]] int rank() const override;
    [[nodiscard]] std::string describe(int rank) const override { return std::to_string(rank); }
    [[nodiscard]] std::uint32_t site_of(int rank) const override { return at(rank).site; }
    [[nodiscard]] bool is_relayed(int one, int other) const override {
      return at(one).closed && at(other).closed;
    }
    [[nodiscard]] TimePoint now() const override { return world_.now_; }

    void live();
    void yield();
    [[nodiscard]] const Peer& at(int rank) const { return world_.peers[view_[rank]]; }
    [[nodiscard]] bool gone() const { return killed || left; }
    [[nodiscard]] bool can_run() const;

    SyncWorld& world_;
    std::thread thread_;
    std::condition_variable turn_;
    std::vector<int> view_;
    std::uint64_t round_ = 0;
    bool unhashed_ = false;
    std::deque<Message> messages_;
    std::optional<Meeting> meeting_;
  };

  explicit SyncWorld(std::mt19937_64& random) : random_(random) {}

  /// False if the peers came to wait for one another, or never came to an end.
  bool run(Faults faults);

  std::deque<Peer> peers;
  std::uint64_t events = 0;

 private:
  void resume(Peer& peer);
  bool step(Faults& faults);
  bool hold_meeting();
  bool move_message(Peer& peer, Faults& faults);

  std::mt19937_64& random_;
  TimePoint now_;
  std::uint64_t rounds_ = 0;
  std::mutex mutex_;
  std::condition_variable returned_;
  Peer* running_ = nullptr;
};

}  // namespace ferrule::simulator
