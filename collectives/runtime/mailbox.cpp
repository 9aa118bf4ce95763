#include "collectives/runtime/mailbox.h"

#include "engine/base/diagnostics.h"
#include "engine/base/limits.h"

namespace ferrule {
namespace {

constexpr int number_bits = 48;
constexpr std::uint64_t number_mask = (std::uint64_t{1} << number_bits) - 1;

std::uint64_t key_of(int sender, std::uint64_t number) {
  return transfer_bit | static_cast<std::uint64_t>(sender) << number_bits | number;
}

std::uint64_t shape_of(const Borrow& data) {
  return data.count << 8 | static_cast<std::uint64_t>(data.type);
}

std::string describe_shape(std::uint64_t shape) {
  const auto type = static_cast<DataType>(shape & 0xff);
  return fmt::format("{} x {}", shape >> 8, type <= last_data_type ? name_of(type) : "?");
}

Error mismatch_of(std::uint64_t sent, std::uint64_t expected) {
  return make_error(ErrorCode::mismatch, "the sender passed {}, and the receiver {}",
                    describe_shape(sent), describe_shape(expected));
}

Error timed_out(const char* cause) { return {ErrorCode::timeout, cause}; }

}  // namespace

int Mailbox::Ranks::find(const Epoch& epoch, PeerId peer) {
  if (roster_ != epoch.roster) {
    std::unordered_map<PeerId, int> ranks;
    for (int rank = 0; const Member& member : epoch.members) ranks.emplace(member.id, rank++);
    ranks_ = std::move(ranks);
    roster_ = epoch.roster;
  }
  const auto found = ranks_.find(peer);
  return found == ranks_.end() ? -1 : found->second;
}

void Mailbox::submit(const std::shared_ptr<Transmission>& transmission) {
  Transmission& call = *transmission;
  if (failed_) return call.fail(failed_->code, failed_->message);
  if (call.peer != 0 && rank_of(call.peer) < 0) {
    return call.fail(ErrorCode::peer_lost, "that peer is gone");
  }
  if (call.sending && sends_.size() >= max_pending_sends && (call.tag & internal_tag_bit) == 0) {
    return call.fail(ErrorCode::invalid_argument,
                     fmt::format("at most {} sends may be unfinished", max_pending_sends));
  }
  const std::uint64_t number = ++last_number_;
  deadlines_.emplace(call.deadline, number);
  if (call.sending) {
    sends_[number] = {transmission};
    offer(number, call);
  } else {
    find_offer(receives_[number] = {transmission, {call.tag, call.peer, number}});
  }
}

void Mailbox::offer(std::uint64_t number, const Transmission& send) {
  if (send.peer == self()) {
    on_offer({{self(), number}, send.tag, shape_of(send.data)});
  } else {
    io_.send(rank_of(send.peer), {.kind = FrameKind::offer,
                                  .call = number,
                                  .digest = shape_of(send.data),
                                  .wave = static_cast<std::uint32_t>(send.tag >> 32),
                                  .tag = static_cast<std::uint32_t>(send.tag)});
  }
}

bool Mailbox::on_frame(int rank, const FrameHeader& header) {
  const MessageId id{epoch_->members[rank].id, header.call};
  if (header.call > number_mask) return false;
  if (header.kind == FrameKind::offer) {
    return on_offer({id, std::uint64_t{header.wave} << 32 | header.tag, header.digest});
  }
  if (header.kind == FrameKind::receipt && header.wave <= abandoned) {
    on_receipt(rank, header);
  } else if (header.kind == FrameKind::settled) {
    on_settled(id);
  } else {
    return false;
  }
  return true;
}

// The receiver.

bool Mailbox::on_offer(const Offer& offer) {
  if (answers_.contains(offer.id) || receive_of_.contains(offer.id)) return true;
  if (const auto number = matcher_.claim_receive(offer)) {
    match(receives_.at(*number), offer);
  } else if (matcher_.offers() < max_pending_sends * epoch_->members.size()) {
    matcher_.add_offer(offer);
  } else {
    return false;
  }
  return true;
}

void Mailbox::find_offer(Incoming& receive) {
  if (const auto offer = matcher_.add_receive(receive.ticket)) match(receive, *offer);
}

void Mailbox::match(Incoming& receive, const Offer& offer) {
  const std::uint64_t shape = shape_of(receive.call->data);
  if (offer.shape != shape) {
    answer(offer.id, refused, shape);
    return end_receive(receive, mismatch_of(offer.shape, shape));
  }
  receive_of_[offer.id] = receive.ticket.number;
  receive.matched = offer.id;
  start_receiving(offer.id, *receive.call);
}

void Mailbox::start_receiving(const MessageId& id, Transmission& call) {
  if (id.first == self()) {
    Outgoing& send = sends_.at(id.second);
    send.moving = send.accepted = true;
    start_job(rank_, id.second, send.call.get(), &call);
  } else {
    answer(id, accepted, 0);
    start_job(rank_of(id.first), id.second, nullptr, &call);
  }
}

void Mailbox::answer(const MessageId& id, Answer word, std::uint64_t shape) {
  if (id.first == self()) return finish_send(id.second, word, shape);
  if (word != accepted) answers_[id] = {word, shape};
  io_.send(rank_of(id.first),
           {.kind = FrameKind::receipt, .call = id.second, .digest = shape, .wave = word});
}

void Mailbox::finish_receive(const MessageId& id) {
  const auto found = receive_of_.find(id);
  if (found == receive_of_.end()) return;
  Incoming& receive = receives_.at(found->second);
  Transmission& call = *receive.call;
  answer(id, delivered, 0);
  partners_.insert(id.first);
  // A sender that joined after the call was made has a rank only in the present epoch.
  const int believed = believed_ranks_.find(*call.view->epoch, id.first);
  call.report.source = believed >= 0 ? believed : rank_of(id.first);
  end_receive(receive, {});
}

/// Also how a sender withdraws a message that it has not begun to move.
void Mailbox::on_settled(const MessageId& id) {
  if (answers_.erase(id) > 0) return;
  matcher_.remove_offer(id);
  const auto matched = receive_of_.extract(id);
  if (!matched) return;
  io_.release_transfer(key_of(rank_of(id.first), id.second));
  Incoming& receive = receives_.at(matched.mapped());
  receive.matched.reset();
  if (matcher_.overtaken(receive.ticket)) {
    end_receive(receive, timed_out("its send timed out after a later receive had matched"));
  } else {
    find_offer(receive);
  }
}

void Mailbox::end_receive(Incoming& receive, const Result<void>& outcome) {
  const std::uint64_t number = receive.ticket.number;
  matcher_.remove_receive(receive.ticket);
  if (receive.matched) receive_of_.erase(*receive.matched);
  end(number, *receive.call, outcome);
  receives_.erase(number);
}

// The sender.

void Mailbox::on_receipt(int rank, const FrameHeader& header) {
  const auto found = sends_.find(header.call);
  if (found == sends_.end() || found->second.call->peer != epoch_->members[rank].id) {
    return io_.send(rank, {.kind = FrameKind::settled, .call = header.call});
  }
  Outgoing& send = found->second;
  if (send.moving) {
    // The kernel may hold on to the data for a moment after it has arrived.
    send.delivered = header.wave == delivered;
  } else if (header.wave == accepted) {
    send.moving = send.accepted = true;
    start_job(rank_, header.call, send.call.get(), nullptr);
  } else {
    finish_send(header.call, static_cast<Answer>(header.wave), header.digest);
  }
}

void Mailbox::finish_send(std::uint64_t number, Answer word, std::uint64_t their_shape) {
  const Transmission& call = *sends_.at(number).call;
  if (call.peer != self()) {
    io_.send(rank_of(call.peer), {.kind = FrameKind::settled, .call = number});
  }
  if (word == refused) {
    end_send(number, mismatch_of(shape_of(call.data), their_shape));
  } else if (word == abandoned) {
    end_send(number, timed_out("its receive timed out after a later one had matched"));
  } else {
    partners_.insert(call.peer);
    end_send(number, {});
  }
}

void Mailbox::end_send(std::uint64_t number, const Result<void>& outcome) {
  end(number, *sends_.at(number).call, outcome);
  sends_.erase(number);
}

// Both.

/// The call is its caller's again after this.
void Mailbox::end(std::uint64_t number, Transmission& call, const Result<void>& outcome) {
  deadlines_.erase({call.deadline, number});
  if (!outcome) return call.fail(outcome.error().code, outcome.error().message);
  call.report.epoch = epoch_->number;
  call.complete({});
}

/// Takes those ends of the message that are on this peer.
void Mailbox::start_job(int sender, std::uint64_t number, Transmission* send,
                        Transmission* receive) {
  const Borrow& data = (send != nullptr ? send : receive)->data;
  const Shape shape;
  Builder builder(shape);
  const Block input = builder.input(0, data.count);
  const Block output = Builder::output(0, data.count);
  Job job{key_of(sender, number), shape_of(data)};
  if (send != nullptr) {
    job.input = bytes_of(send->data).data();
    job.load_lease = send->lease;
    job.gates[0] = send->loaded;
    job.borrower = send;
    if (receive == nullptr) builder.send(input, rank_of(send->peer));
  }
  if (receive != nullptr) {
    job.output = const_cast<std::byte*>(bytes_of(receive->data).data());
    job.store_lease = receive->lease;
    job.gates[1] = receive->loaded;
    send != nullptr ? builder.copy(input, output) : builder.receive(sender, data.count, 1, output);
  }
  job.plan = std::make_shared<const Plan>(builder.schedule,
                                          Layout{.type = data.type,
                                                 .input_on_device = job.load_lease != nullptr,
                                                 .output_on_device = job.store_lease != nullptr},
                                          slice_limit_, slice_budget_);
  for (Transmission* call : {send, receive}) {
    if (call == nullptr) continue;
    ++call->report.attempts;
    call->report.bytes_sent = job.plan->bytes_sent;
    call->report.bytes_received = job.plan->bytes_received;
  }
  io_.start_transfer(std::move(job));
}

void Mailbox::on_done(std::uint64_t key) {
  io_.release_transfer(key);
  const auto sender = static_cast<int>((key & ~transfer_bit) >> number_bits);
  const std::uint64_t number = key & number_mask;
  if (sender != rank_ || sends_.at(number).call->peer == self()) {
    finish_receive({epoch_->members[sender].id, number});
  } else if (Outgoing& send = sends_.at(number); send.delivered) {
    finish_send(number, delivered, 0);
  } else {
    send.moving = false;
  }
}

bool Mailbox::is_cut_off(PeerId peer) const {
  const Impasse& impasse = epoch_->impasse;
  return (impasse.one == self() && impasse.other == peer) ||
         (impasse.other == self() && impasse.one == peer);
}

Result<void> Mailbox::may_go_on(const Transmission& call, PeerId peer, TimePoint now) {
  if (peer != 0 && rank_of(peer) < 0) return Error{ErrorCode::peer_lost, epoch_->change};
  if (call.deadline <= now) return timed_out("it timed out");
  if (is_cut_off(peer)) return Error{ErrorCode::unreachable, epoch_->impasse.reason};
  return {};
}

/// Each step in these loops may remove the entry that it is at, and no other of that map.
void Mailbox::begin_epoch(EpochPtr epoch, int rank, TimePoint now) {
  epoch_ = std::move(epoch);
  rank_ = rank;
  ranks_ = {};
  partners_.clear();
  slice_budget_ = Budget::of(epoch_->max_in_flight_bytes(), 1).message_bytes;
  matcher_.clear_offers();
  // Their senders have given up, and will never settle them.
  std::erase_if(answers_, [&](const auto& entry) {
    return rank_of(entry.first.first) < 0 || is_cut_off(entry.first.first);
  });
  for (const auto& [id, word] : answers_) answer(id, word.first, word.second);
  for (auto next = sends_.begin(); next != sends_.end();) {
    auto& [number, send] = *next++;
    send.moving = send.accepted = send.delivered = false;
    if (const auto alive = may_go_on(*send.call, send.call->peer, now); !alive) {
      end_send(number, alive);
    }
  }
  for (auto next = receives_.begin(); next != receives_.end();) resume(next++->second, now);
  for (auto next = sends_.begin(); next != sends_.end();) {
    const auto& [number, send] = *next++;
    offer(number, *send.call);
  }
}

void Mailbox::resume(Incoming& receive, TimePoint now) {
  const std::optional<MessageId> id = receive.matched;
  const auto alive = may_go_on(*receive.call, id ? id->first : receive.call->peer, now);
  const bool has_send =
      id && (id->first == self() ? sends_.contains(id->second) : rank_of(id->first) >= 0);
  if (!alive) {
    // Otherwise the message is offered again, and goes to the next receive.
    if (has_send && matcher_.overtaken(receive.ticket) && !is_cut_off(id->first)) {
      answer(*id, abandoned, 0);
    }
    end_receive(receive, alive);
  } else if (id) {
    has_send ? start_receiving(*id, *receive.call) : on_settled(*id);
  }
}

void Mailbox::shorten_deadline(const detail::Operation& operation, TimePoint deadline) {
  const auto shorten = [&](const auto& messages) {
    for (const auto& [number, message] : messages) {
      Transmission& call = *message.call;
      if (&call != &operation || call.deadline <= deadline) continue;
      deadlines_.erase({std::exchange(call.deadline, deadline), number});
      deadlines_.emplace(deadline, number);
      call.leaves_on_failure = false;  // Its caller has given it up.
    }
  };
  shorten(sends_);
  shorten(receives_);
}

bool Mailbox::expire(TimePoint now) {
  bool stuck = false;
  while (!deadlines_.empty() && next_tick() <= now) {
    const std::uint64_t number = deadlines_.extract(deadlines_.begin()).value().second;
    stuck = !time_out(number) || stuck;
  }
  return !stuck;
}

/// False if the call is moving.
bool Mailbox::time_out(std::uint64_t number) {
  if (const auto receive = receives_.find(number); receive != receives_.end()) {
    if (receive->second.matched) return false;
    end_receive(receive->second, timed_out("no matching send came in time"));
    return true;
  }
  const Outgoing& send = sends_.at(number);
  if (send.accepted) return false;
  if (send.call->peer == self()) {
    on_settled({self(), number});
  } else {
    io_.send(rank_of(send.call->peer), {.kind = FrameKind::settled, .call = number});
  }
  end_send(number, timed_out("no matching receive came in time"));
  return true;
}

void Mailbox::fail_all(const Error& error) {
  failed_ = error;
  while (!sends_.empty()) end_send(sends_.begin()->first, error);
  while (!receives_.empty()) end_receive(receives_.begin()->second, error);
  matcher_.clear_offers();
  answers_.clear();
  deadlines_.clear();
}

}  // namespace ferrule
