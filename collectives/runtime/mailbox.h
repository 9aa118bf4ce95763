// Send and receive: has the matcher pair them, and the executor move the data. No I/O.
//
//   sender     offer ->               slices ->               settled ->
//   receiver            <- accepted               <- delivered
//
// Both sides remember a message until it is settled, and repeat their last word in a new epoch. So
// a message between two survivors arrives exactly once, whoever else comes or goes.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "collectives/calls/operation.h"
#include "collectives/executor/job.h"
#include "collectives/runtime/matcher.h"
#include "engine/net/frame.h"

namespace ferrule {

/// None of these may call back into the mailbox before it returns.
class MailboxIo {
 public:
  virtual void send(int rank, const FrameHeader& header) = 0;
  virtual void start_transfer(Job job) = 0;
  virtual void release_transfer(std::uint64_t key) = 0;

 protected:
  ~MailboxIo() = default;
};

class Mailbox {
 public:
  explicit Mailbox(MailboxIo& io, std::size_t slice_limit = max_slot_bytes)
      : io_(io), slice_limit_(slice_limit) {}

  void submit(const std::shared_ptr<Transmission>& transmission);
  /// False if no member that follows the protocol sends it.
  [[nodiscard]] bool on_frame(int rank, const FrameHeader& header);
  void on_done(std::uint64_t key);

  /// The jobs of the previous epoch must be gone.
  void begin_epoch(EpochPtr epoch, int rank, TimePoint now);
  /// Likewise. Later submissions fail in the same way.
  void fail_all(const Error& error);

  /// Does nothing unless the operation is an unfinished message with a later deadline.
  void shorten_deadline(const detail::Operation& operation, TimePoint deadline);
  /// Fails what has timed out. False if one of those is moving, which only a new epoch can stop.
  [[nodiscard]] bool expire(TimePoint now);
  [[nodiscard]] TimePoint next_tick() const {
    return deadlines_.empty() ? never : deadlines_.begin()->first;
  }
  /// Whether a message has passed between this peer and that one in this epoch.
  [[nodiscard]] bool has_delivered(PeerId peer) const { return partners_.contains(peer); }
  [[nodiscard]] bool busy() const {
    return !sends_.empty() || !receives_.empty() || !answers_.empty();
  }

 private:
  /// `abandoned` says that the receive timed out, and that no other may take its place.
  enum Answer : std::uint32_t { accepted, delivered, refused, abandoned };

  /// As `Epoch::rank_of`, in constant time once it has been asked about the same members.
  class Ranks {
   public:
    int find(const Epoch& epoch, PeerId peer);

   private:
    std::optional<std::uint64_t> roster_;
    std::unordered_map<PeerId, int> ranks_;
  };

  struct Outgoing {
    std::shared_ptr<Transmission> call;
    bool accepted = false;
    bool moving = false;  ///< The executor has its memory.
    bool delivered = false;
  };

  struct Incoming {
    std::shared_ptr<Transmission> call;
    Matcher::Ticket ticket;
    std::optional<MessageId> matched{};
  };

  void offer(std::uint64_t number, const Transmission& send);
  bool on_offer(const Offer& offer);
  void on_receipt(int rank, const FrameHeader& header);
  void on_settled(const MessageId& id);
  void find_offer(Incoming& receive);
  void match(Incoming& receive, const Offer& offer);
  void start_receiving(const MessageId& id, Transmission& call);
  void start_job(int sender, std::uint64_t number, Transmission* send, Transmission* receive);
  void answer(const MessageId& id, Answer word, std::uint64_t shape);
  void finish_receive(const MessageId& id);
  void finish_send(std::uint64_t number, Answer word, std::uint64_t their_shape);
  void end_receive(Incoming& receive, const Result<void>& outcome);
  void end_send(std::uint64_t number, const Result<void>& outcome);
  void end(std::uint64_t number, Transmission& call, const Result<void>& outcome);
  /// Whether this epoch begins with an impasse between the two.
  [[nodiscard]] bool is_cut_off(PeerId peer) const;
  Result<void> may_go_on(const Transmission& call, PeerId peer, TimePoint now);
  void resume(Incoming& receive, TimePoint now);
  bool time_out(std::uint64_t number);
  [[nodiscard]] PeerId self() const { return epoch_->members[rank_].id; }
  int rank_of(PeerId peer) { return ranks_.find(*epoch_, peer); }

  MailboxIo& io_;
  std::size_t slice_limit_;
  std::size_t slice_budget_ = 0;  // Of this epoch.
  std::set<PeerId> partners_;
  EpochPtr epoch_;
  int rank_ = 0;
  Ranks ranks_;
  Ranks believed_ranks_;  // In the view of the last receive that succeeded.
  std::optional<Error> failed_;
  std::uint64_t last_number_ = 0;  // Sends and receives are numbered together.
  std::map<std::uint64_t, Outgoing> sends_;
  std::map<std::uint64_t, Incoming> receives_;
  std::set<std::pair<TimePoint, std::uint64_t>> deadlines_;  // Those that `expire` has yet to see.
  Matcher matcher_;
  std::map<MessageId, std::uint64_t> receive_of_;
  std::map<MessageId, std::pair<Answer, std::uint64_t>> answers_;
};

}  // namespace ferrule
