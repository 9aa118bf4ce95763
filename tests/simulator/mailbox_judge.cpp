#include "tests/simulator/mailbox_judge.h"

#include <algorithm>

namespace ferrule::simulator {
namespace {

/// The outcome of a call that the mailbox has not ended.
constexpr ErrorCode no_outcome = ErrorCode::no_state;

bool takes(const MessageCall& receive, const MessageCall& send) {
  return send.call->sending && !receive.call->sending && send.call->peer == receive.owner &&
         send.call->tag == receive.call->tag &&
         (receive.call->peer == 0 || receive.call->peer == send.owner);
}

}  // namespace

MessageCall& MailboxJudge::add(PeerId owner) {
  calls_.push_back({owner, calls_.size(), std::make_shared<Transmission>()});
  calls_.back().call->outcome = Error{no_outcome, {}};
  return calls_.back();
}

void MailboxJudge::after_step(PeerId peer, const Epoch& epoch, bool aborted) {
  // Both ends of a message to oneself end in one step, so all are marked before any is judged.
  std::vector<const MessageCall*> ended;
  for (MessageCall& entry : calls_) {
    if (entry.owner != peer || entry.ended) continue;
    const Result<void>& outcome = entry.call->outcome;
    if (!outcome && outcome.error().code == no_outcome) continue;
    world_.trace("", "call {} ends: {}", entry.number, outcome ? "ok" : outcome.error().message);
    entry.ended = true;
    ended.push_back(&entry);
    if (outcome && !entry.call->sending) judge_receipt(entry, epoch);
  }
  for (const MessageCall* entry : ended) {
    const Transmission& call = *entry->call;
    require(world_.now() <= call.deadline + grace_, "message deadline: call {} ends late",
            entry->number);
    if (call.outcome) {
      require(entry->other != nullptr, "delivery: send {} succeeds, and nobody has the data",
              entry->number);
    } else {
      require(aborted ? entry->failed_with(ErrorCode::outcome_unknown) : has_ground(*entry, epoch),
              "message cause: call {} has no ground for {}", entry->number,
              call.outcome.error().message);
    }
    count(*entry);
  }
}

void MailboxJudge::judge_receipt(MessageCall& receive, const Epoch& epoch) {
  const std::size_t count = receive.call->data.count;
  require(receive.words[0] < calls_.size() && receive.words[0] == receive.words[count - 1],
          "delivery: receive {} succeeds without a message", receive.number);
  MessageCall& send = calls_[receive.words[0]];
  require(takes(receive, send) && send.call->data.count == count,
          "delivery: receive {} has message {}, which is not for it", receive.number, send.number);
  require(send.other == nullptr, "exactly once: message {} arrives twice", send.number);
  const int believed = receive.call->view->epoch->rank_of(send.owner);
  require(receive.call->report.source == (believed >= 0 ? believed : epoch.rank_of(send.owner)),
          "delivery: receive {} names the wrong source", receive.number);
  for (const MessageCall& sibling : calls_) {
    if (sibling.other == nullptr || sibling.owner != send.owner || !takes(receive, sibling))
      continue;
    require((sibling.number < send.number) == (sibling.other->number < receive.number),
            "message order: messages {} and {} arrive swapped", sibling.number, send.number);
  }
  send.other = &receive;
  receive.other = &send;
}

bool MailboxJudge::has_ground(const MessageCall& failed, const Epoch& epoch) const {
  const Transmission& call = *failed.call;
  const auto has_counterpart = [&](auto condition) {
    return std::any_of(calls_.begin(), calls_.end(), [&](const MessageCall& other) {
      return (takes(failed, other) || takes(other, failed)) && condition(other);
    });
  };
  switch (call.outcome.error().code) {
    case ErrorCode::peer_lost:
      if (call.peer != 0) return epoch.rank_of(call.peer) < 0;
      return call.report.attempts > 0 && has_counterpart([&](const MessageCall& send) {
               return epoch.rank_of(send.owner) < 0;
             });
    case ErrorCode::mismatch:
      return failed.other == nullptr && has_counterpart([&](const MessageCall& other) {
               return other.call->data.count != call.data.count &&
                      (!call.sending || other.failed_with(ErrorCode::mismatch));
             });
    case ErrorCode::timeout:
      // A call shares the timeout of its other end only if a later receive has matched meanwhile.
      return call.deadline <= world_.now() || has_counterpart([&](const MessageCall& other) {
               const MessageCall& receive = call.sending ? other : failed;
               const auto overtakes = [&](const MessageCall& later) {
                 return later.number > receive.number && later.owner == receive.owner &&
                        !later.call->sending && later.call->tag == call.tag &&
                        (later.call->report.attempts > 0 || later.failed_with(ErrorCode::mismatch));
               };
               return other.failed_with(ErrorCode::timeout) && receive.call->report.attempts > 0 &&
                      std::any_of(calls_.begin(), calls_.end(), overtakes);
             });
    default:
      return false;
  }
}

void MailboxJudge::count(const MessageCall& ended) {
  using enum Counter;
  const Transmission& call = *ended.call;
  if (call.outcome && !call.sending) {
    world_.count(message_delivered);
    if (call.peer == 0) world_.count(message_from_any_rank);
    if (ended.other->owner == ended.owner) world_.count(message_to_oneself);
    if (call.report.attempts > 1) world_.count(message_moved_again);
    if (call.view->epoch->rank_of(ended.other->owner) < 0) world_.count(message_from_newcomer);
  } else if (ended.failed_with(ErrorCode::timeout) && call.deadline > world_.now()) {
    world_.count(call.sending ? message_send_overtaken : message_receive_overtaken);
  } else if (ended.failed_with(ErrorCode::timeout)) {
    world_.count(message_failed_timeout);
  } else if (ended.failed_with(ErrorCode::peer_lost)) {
    world_.count(message_failed_peer_lost);
  } else if (ended.failed_with(ErrorCode::mismatch)) {
    world_.count(message_failed_mismatch);
  }
}

void MailboxJudge::on_gone(PeerId peer) {
  for (MessageCall& entry : calls_)
    entry.lost = entry.lost || (entry.owner == peer && !entry.ended);
}

void MailboxJudge::check_calm() const {
  for (const MessageCall& waiting : calls_) {
    if (!waiting.pending()) continue;
    require(waiting.other == nullptr, "message progress: send {} has arrived, and does not end",
            waiting.number);
    for (const MessageCall& other : calls_) {
      if (!takes(waiting, other) && !takes(other, waiting)) continue;
      require(!other.pending(), "message progress: calls {} and {} never meet", waiting.number,
              other.number);
      const bool passed_over = other.other != nullptr && other.other->owner == waiting.owner &&
                               other.other->number > waiting.number;
      require(!passed_over, "message order: call {} was passed over for call {}", waiting.number,
              passed_over ? other.other->number : 0);
    }
  }
}

void MailboxJudge::check_all_ended() const {
  for (const MessageCall& entry : calls_) {
    require(!entry.pending(), "message deadline: call {} never ends", entry.number);
  }
}

}  // namespace ferrule::simulator
