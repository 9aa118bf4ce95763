// One peer's collective calls in their order, from submission to their one outcome. No I/O.
//
// A call commits after all before it, once this peer knows that every peer holds its result. That
// knowledge spreads as votes, along the ways that `Voting` lays out. An early call needs no votes:
// the peer keeps a copy of the result, which a verdict can hand to those that lack it.
//
// A call that fails keeps its place in the order as a void one, which only votes. So the numbers of
// all peers stay aligned, and a call that is void on some peers only is caught as a mismatch.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "collectives/protocol/call.h"
#include "collectives/protocol/voting.h"
#include "engine/base/fifo.h"
#include "engine/net/frame.h"

namespace ferrule {

/// None of these may call back into the ledger before it returns.
class LedgerIo {
 public:
  /// The call has committed, so its undo data can go.
  virtual void release(std::uint64_t call) = 0;
  virtual void send(int rank, const FrameHeader& header) = 0;
  /// Stops a call that resumes from writing anything more in this epoch. Returns the elements to
  /// which this attempt has given their final values.
  virtual std::vector<Range> halt(std::uint64_t call) = 0;

 protected:
  ~LedgerIo() = default;
};

class Ledger {
 public:
  explicit Ledger(LedgerIo& io) : io_(io) {}

  void submit(std::shared_ptr<Call> call, TimePoint now);
  void on_held(std::uint64_t call, TimePoint now);
  /// Takes a vote or an announcement. One that breaks the protocol counts as a failed link.
  void on_frame(int rank, const FrameHeader& header, TimePoint now);
  void tick(TimePoint now);
  [[nodiscard]] TimePoint next_tick() const;

  /// Nothing starts or commits from here until the next epoch. The first cause stands.
  void freeze(EpochReport::Cause cause, std::uint64_t subject = 0, std::string detail = {});
  [[nodiscard]] bool frozen() const { return frozen_; }
  [[nodiscard]] EpochReport epoch_report() const;

  /// Whether the verdict agrees with what this peer knows.
  [[nodiscard]] bool can_adopt(const Epoch& epoch, PeerId self) const;
  /// Tells the calls that resume what the verdict keeps. It comes before their jobs are stopped.
  void take_repairs(const Epoch& verdict);
  /// Finishes the calls that the verdict commits. It allocates nothing, and `adopt` includes it.
  void commit_by(const Epoch& verdict);
  /// The jobs of the previous epoch must have been stopped.
  void adopt(EpochPtr epoch, int rank, TimePoint now);
  /// Likewise, for all calls. Later ones fail in the same way.
  void fail_all(const Error& error);

  [[nodiscard]] std::uint64_t committed() const { return first_; }
  /// Whether a call has succeeded in this epoch.
  [[nodiscard]] bool fruitful() const { return fruitful_; }
  /// Whether any call, void or not, has yet to commit.
  [[nodiscard]] bool busy() const { return !entries_.empty(); }
  /// Whether any caller has yet to learn an outcome.
  [[nodiscard]] bool owes_outcomes() const { return unfinished_ > 0; }
  /// No unfinished call has an earlier deadline.
  [[nodiscard]] TimePoint earliest_deadline() const { return earliest_deadline_; }
  void recompute_deadline();
  /// "all_reduce #412".
  [[nodiscard]] std::string last_call() const;

 private:
  struct Entry {
    std::shared_ptr<Call> call;  ///< Null once void.
    std::string_view name;
    Error failure;  ///< Why it is void.
    Terms terms;
    bool held = false;
    bool announced = false;
    std::size_t votes_cast = 0;
    Voting::Votes votes_heard = 0;

    [[nodiscard]] Resumption* resumption() const {
      return call && call->resumption ? &*call->resumption : nullptr;
    }
  };

  /// Frames for a call that has not started here.
  struct Heard {
    std::uint64_t digest = 0;
    Voting::Votes votes = 0;
  };

  void advance(TimePoint now);
  bool start_next(TimePoint now);
  void vote(std::size_t index);
  bool commit_next();
  void screen(std::size_t index);
  void make_void(std::size_t index, Error cause, const EpochPtr& epoch);
  void finish(Entry& entry, Result<void> outcome, const EpochPtr& epoch);
  void send(int rank, FrameKind kind, std::size_t index, std::uint32_t vote_number);
  [[nodiscard]] Error in_context(std::size_t index, const Error& cause) const;

  LedgerIo& io_;
  EpochPtr epoch_;
  int rank_ = 0;
  Voting voting_;
  bool frozen_ = true;
  bool fruitful_ = false;
  EpochReport grounds_;
  std::optional<Error> failed_;

  Fifo<Entry> entries_;  // The front one has the number `first_`.
  std::uint64_t first_ = 0;
  std::size_t started_ = 0;  // How many at the front have started.
  std::size_t held_ = 0;     // How many at the front have their results.
  std::size_t unfinished_ = 0;
  std::string_view last_name_;
  std::map<std::uint64_t, Heard> heard_;
  std::map<std::uint64_t, std::pair<Error, EpochPtr>> failed_calls_;
  /// By number, modulo the window. Committing a call proves that all peers started it, and so that
  /// they have committed the one whose copy it replaces.
  std::array<std::optional<KeptResult>, call_window> kept_;
  TimePoint earliest_deadline_ = never;
  TimePoint announce_at_ = never;
};

}  // namespace ferrule
