// Pairs receives with the offers of senders, each step in logarithmic time. An offer goes to the
// oldest receive that takes it, and a receive gets the oldest offer that it takes.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "master/control/messages.h"

namespace ferrule {

/// A sender, and its number for the message.
using MessageId = std::pair<PeerId, std::uint64_t>;

struct Offer {
  MessageId id;
  std::uint64_t tag = 0;
  std::uint64_t shape = 0;  ///< Count and type.
};

class Matcher {
 public:
  /// A place in the queue for one tag and sender.
  struct Ticket {
    std::uint64_t tag = 0;
    PeerId sender = 0;         ///< 0 stands for any.
    std::uint64_t number = 0;  ///< Lower is older.

    bool operator<(const Ticket& other) const {
      return std::tie(tag, sender, number) < std::tie(other.tag, other.sender, other.number);
    }
  };

  /// Returns the offer that the receive gets. If there is none, the receive waits. One that has
  /// lost its message may come again with the same ticket, unless it is `overtaken`.
  std::optional<Offer> add_receive(const Ticket& receive);
  void remove_receive(const Ticket& receive);
  /// For a receive that has its offer: whether a later one has since got an offer that this one
  /// takes too. To match either side of it anew could then put messages out of order.
  [[nodiscard]] bool overtaken(const Ticket& receive) const { return !leading_.contains(receive); }

  /// Returns the number of the waiting receive that gets the offer, if there is one.
  std::optional<std::uint64_t> claim_receive(const Offer& offer);
  /// Keeps an offer that no receive waits for.
  void add_offer(const Offer& offer);
  void remove_offer(const MessageId& id);
  void clear_offers();
  [[nodiscard]] std::size_t offers() const { return offers_.size(); }

 private:
  void note_match(const Ticket& receive, const Offer& offer);

  std::set<Ticket> waiting_;
  std::set<Ticket> leading_;  // The receives that have an offer and are not overtaken.
  std::uint64_t arrivals_ = 0;
  std::map<MessageId, Ticket> offers_;
  std::map<Ticket, Offer> queues_;  // Each offer is queued under its sender, and under any.
};

}  // namespace ferrule
