#include "collectives/runtime/matcher.h"

namespace ferrule {
namespace {

constexpr PeerId any_sender = 0;

bool in_queue(const Matcher::Ticket& ticket, std::uint64_t tag, PeerId sender) {
  return ticket.tag == tag && ticket.sender == sender;
}

}  // namespace

std::optional<Offer> Matcher::add_receive(const Ticket& receive) {
  const auto oldest = queues_.lower_bound({receive.tag, receive.sender});
  if (oldest == queues_.end() || !in_queue(oldest->first, receive.tag, receive.sender)) {
    leading_.erase(receive);
    waiting_.insert(receive);
    return std::nullopt;
  }
  const Offer offer = oldest->second;
  remove_offer(offer.id);
  note_match(receive, offer);
  return offer;
}

void Matcher::remove_receive(const Ticket& receive) {
  waiting_.erase(receive);
  leading_.erase(receive);
}

std::optional<std::uint64_t> Matcher::claim_receive(const Offer& offer) {
  std::optional<Ticket> oldest;
  for (const PeerId sender : {offer.id.first, any_sender}) {
    const auto first = waiting_.lower_bound({offer.tag, sender});
    if (first == waiting_.end() || !in_queue(*first, offer.tag, sender)) continue;
    if (!oldest || first->number < oldest->number) oldest = *first;
  }
  if (!oldest) return std::nullopt;
  waiting_.erase(*oldest);
  note_match(*oldest, offer);
  return oldest->number;
}

void Matcher::note_match(const Ticket& receive, const Offer& offer) {
  for (const PeerId sender : {offer.id.first, any_sender}) {
    leading_.erase(leading_.lower_bound({offer.tag, sender}),
                   leading_.lower_bound({offer.tag, sender, receive.number}));
  }
  leading_.insert(receive);
}

void Matcher::add_offer(const Offer& offer) {
  const Ticket ticket{offer.tag, offer.id.first, ++arrivals_};
  if (!offers_.emplace(offer.id, ticket).second) return;
  queues_.emplace(ticket, offer);
  queues_.emplace(Ticket{ticket.tag, any_sender, ticket.number}, offer);
}

void Matcher::remove_offer(const MessageId& id) {
  const auto found = offers_.find(id);
  if (found == offers_.end()) return;
  const Ticket& ticket = found->second;
  queues_.erase(ticket);
  queues_.erase({ticket.tag, any_sender, ticket.number});
  offers_.erase(found);
}

void Matcher::clear_offers() {
  offers_.clear();
  queues_.clear();
}

}  // namespace ferrule
