#include "collectives/mailbox.h"

#include <algorithm>

#include "engine/diagnostics.h"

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
  return fmt::format("{} x {}", shape >> 8, type <= DataType::float64 ? name_of(type) : "?");
}

std::string describe_mismatch(std::uint64_t sent, std::uint64_t expected) {
  return fmt::format("the sender passed {}, and the receiver {}", describe_shape(sent),
                     describe_shape(expected));
}

bool takes(const Transmission& receive, PeerId sender, std::uint64_t tag) {
  return receive.tag == tag && (receive.peer == 0 || receive.peer == sender);
}

}  // namespace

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
  next_tick_ = std::min(next_tick_, call.deadline);
  if (call.sending) {
    sends_[++last_number_] = {transmission};
    offer(last_number_, call);
  } else {
    find_offer(receives_.insert(receives_.end(), {transmission}));
  }
}

void Mailbox::offer(std::uint64_t number, const Transmission& send) {
  if (send.peer == self()) {
    on_offer({{self(), number}, send.tag, shape_of(send.data)});
  } else {
    host_.send(rank_of(send.peer), {.kind = FrameKind::offer,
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
  if (header.kind == FrameKind::receipt && header.wave <= refused) {
    on_receipt(rank, header);
  } else if (header.kind == FrameKind::settled) {
    on_settled(id);
  } else {
    return false;
  }
  return true;
}

// The receiver.

Mailbox::Receives::iterator Mailbox::receive_of(const MessageId& id) {
  return std::find_if(receives_.begin(), receives_.end(), [&](const Incoming& receive) {
    return receive.matched && receive.matched->id == id;
  });
}

bool Mailbox::on_offer(const Offer& offer) {
  if (answers_.contains(offer.id) || receive_of(offer.id) != receives_.end()) return true;
  const auto receive = std::find_if(receives_.begin(), receives_.end(), [&](const Incoming& entry) {
    return !entry.matched && takes(*entry.call, offer.id.first, offer.tag);
  });
  if (receive != receives_.end()) {
    match(receive, offer);
  } else if (offers_.size() < max_pending_sends * epoch_->members.size()) {
    offers_.push_back(offer);
  } else {
    return false;
  }
  return true;
}

void Mailbox::find_offer(Receives::iterator receive) {
  const auto found = std::find_if(offers_.begin(), offers_.end(), [&](const Offer& offer) {
    return takes(*receive->call, offer.id.first, offer.tag);
  });
  if (found == offers_.end()) return;
  const Offer offer = *found;
  offers_.erase(found);
  match(receive, offer);
}

void Mailbox::match(Receives::iterator receive, const Offer& offer) {
  Transmission& call = *receive->call;
  receive->matched = offer;
  if (offer.shape != shape_of(call.data)) {
    answer(offer.id, refused, shape_of(call.data));
    call.fail(ErrorCode::mismatch, describe_mismatch(offer.shape, shape_of(call.data)));
    receives_.erase(receive);
  } else if (offer.id.first == self()) {
    Outgoing& send = sends_.at(offer.id.second);
    send.moving = send.accepted = true;
    start_job(rank_, offer.id.second, send.call.get(), &call);
  } else {
    start_receiving(*receive);
  }
}

void Mailbox::start_receiving(const Incoming& receive) {
  const MessageId& id = receive.matched->id;
  answer(id, accepted, 0);
  start_job(rank_of(id.first), id.second, nullptr, receive.call.get());
}

void Mailbox::answer(const MessageId& id, Answer word, std::uint64_t shape) {
  if (id.first == self()) return finish_send(id.second, word, shape);
  if (word != accepted) answers_[id] = {word, shape};
  host_.send(rank_of(id.first),
             {.kind = FrameKind::receipt, .call = id.second, .digest = shape, .wave = word});
}

void Mailbox::finish_receive(Receives::iterator receive) {
  Transmission& call = *receive->call;
  const MessageId id = receive->matched->id;
  answer(id, delivered, 0);
  // A sender that joined after the call was made has a rank only in the present epoch.
  const int believed = call.view->epoch->rank_of(id.first);
  call.report.source = believed >= 0 ? believed : rank_of(id.first);
  call.report.epoch = epoch_->number;
  call.complete({});
  receives_.erase(receive);
}

/// Also how a sender withdraws a message that it has not begun to move.
void Mailbox::on_settled(const MessageId& id) {
  if (answers_.erase(id) > 0) return;
  offers_.remove_if([&](const Offer& offer) { return offer.id == id; });
  const auto receive = receive_of(id);
  if (receive == receives_.end()) return;
  host_.release_transfer(key_of(rank_of(id.first), id.second));
  receive->matched.reset();
  find_offer(receive);
}

// The sender.

void Mailbox::on_receipt(int rank, const FrameHeader& header) {
  const auto found = sends_.find(header.call);
  if (found == sends_.end() || found->second.call->peer != epoch_->members[rank].id) {
    return host_.send(rank, {.kind = FrameKind::settled, .call = header.call});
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
  const auto call = std::move(sends_.extract(number).mapped().call);
  if (call->peer != self()) {
    host_.send(rank_of(call->peer), {.kind = FrameKind::settled, .call = number});
  }
  if (word == refused) {
    return call->fail(ErrorCode::mismatch, describe_mismatch(shape_of(call->data), their_shape));
  }
  call->report.epoch = epoch_->number;
  call->complete({});
}

// Both.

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
    if (receive == nullptr) builder.send(input, rank_of(send->peer));
  }
  if (receive != nullptr) {
    job.output = const_cast<std::byte*>(bytes_of(receive->data).data());
    job.store_lease = receive->lease;
    send != nullptr ? builder.copy(input, output) : builder.receive(sender, data.count, 1, output);
  }
  job.plan = std::make_shared<const Plan>(builder.schedule,
                                          Layout{.type = data.type,
                                                 .input_on_device = job.load_lease != nullptr,
                                                 .output_on_device = job.store_lease != nullptr},
                                          slice_limit_);
  for (Transmission* call : {send, receive}) {
    if (call == nullptr) continue;
    ++call->report.attempts;
    call->report.bytes_sent = job.plan->bytes_sent;
    call->report.bytes_received = job.plan->bytes_received;
  }
  host_.start_transfer(std::move(job));
}

void Mailbox::on_done(std::uint64_t key) {
  host_.release_transfer(key);
  const auto sender = static_cast<int>((key & ~transfer_bit) >> number_bits);
  const std::uint64_t number = key & number_mask;
  if (sender != rank_ || sends_.at(number).call->peer == self()) {
    const auto receive = receive_of({epoch_->members[sender].id, number});
    if (receive != receives_.end()) finish_receive(receive);
  } else if (Outgoing& send = sends_.at(number); send.delivered) {
    finish_send(number, delivered, 0);
  } else {
    send.moving = false;
  }
}

void Mailbox::begin_epoch(EpochPtr epoch, int rank, TimePoint now) {
  epoch_ = std::move(epoch);
  rank_ = rank;
  const auto ends = [&](Transmission& call, PeerId peer) {
    if (peer != 0 && rank_of(peer) < 0) {
      call.fail(ErrorCode::peer_lost, epoch_->change);
    } else if (call.deadline <= now) {
      call.fail(ErrorCode::timeout, "it timed out");
    }
    return call.done.is_set();
  };
  std::erase_if(sends_,
                [&](auto& entry) { return ends(*entry.second.call, entry.second.call->peer); });
  receives_.remove_if([&](Incoming& receive) {
    // Our own messages are offered anew below, if they have not ended.
    if (receive.matched && receive.matched->id.first == self()) receive.matched.reset();
    return ends(*receive.call, receive.matched ? receive.matched->id.first : receive.call->peer);
  });
  std::erase_if(answers_, [&](const auto& entry) { return rank_of(entry.first.first) < 0; });
  offers_.clear();

  for (const auto& [id, word] : answers_) answer(id, word.first, word.second);
  for (const Incoming& receive : receives_) {
    if (receive.matched) start_receiving(receive);
  }
  // An offer to ourselves can finish the send, and so remove it.
  for (auto next = sends_.begin(); next != sends_.end();) {
    auto& [number, send] = *next++;
    send.moving = send.accepted = send.delivered = false;
    offer(number, *send.call);
  }
}

bool Mailbox::expire(TimePoint now) {
  bool stuck = false;
  next_tick_ = never;
  const auto ends = [&](Transmission& call, bool begun) {
    if (call.deadline > now) next_tick_ = std::min(next_tick_, call.deadline);
    stuck = stuck || (call.deadline <= now && begun);
    return call.deadline <= now && !begun;
  };
  receives_.remove_if([&](Incoming& receive) {
    if (!ends(*receive.call, receive.matched.has_value())) return false;
    receive.call->fail(ErrorCode::timeout, "no matching send came in time");
    return true;
  });
  std::erase_if(sends_, [&](auto& entry) {
    Transmission& call = *entry.second.call;
    if (!ends(call, entry.second.accepted)) return false;
    if (call.peer == self()) {
      on_settled({self(), entry.first});
    } else {
      host_.send(rank_of(call.peer), {.kind = FrameKind::settled, .call = entry.first});
    }
    call.fail(ErrorCode::timeout, "no matching receive came in time");
    return true;
  });
  return !stuck;
}

void Mailbox::fail_all(const Error& error) {
  failed_ = error;
  for (const auto& [number, send] : std::exchange(sends_, {}))
    send.call->fail(error.code, error.message);
  for (const Incoming& receive : std::exchange(receives_, {}))
    receive.call->fail(error.code, error.message);
  answers_.clear();
  next_tick_ = never;
}

}  // namespace ferrule
