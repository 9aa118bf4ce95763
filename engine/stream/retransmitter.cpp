#include "engine/stream/retransmitter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/base/slot_pool.h"
#include "engine/stream/stream.h"

namespace ferrule {

bool Retransmitter::queue(const FrameHeader& header, const std::byte* payload,
                          std::uint64_t token) {
  if (header.length <= max_copied_bytes) {
    ordered_.push_back({header, {payload, payload + header.length}});
    return true;
  }
  waiting_.insert(next_bulk_);
  bulk_.emplace(next_bulk_++, Bulk{header, payload, token});
  return false;
}

std::optional<Retransmitter::Outgoing> Retransmitter::next_ordered(Carrier& carrier) {
  if (std::exchange(ordered_carrier_, &carrier) != &carrier) {
    resent_frames_ += std::exchange(ordered_sent_, 0);
  }
  if (ordered_sent_ == ordered_.size()) return std::nullopt;
  const Ordered& frame = ordered_[ordered_sent_];
  return Outgoing{carrier, Envelope::Content::ordered, ordered_acknowledged_ + ordered_sent_++,
                  frame.header, frame.payload.data()};
}

Retransmitter::Outgoing Retransmitter::next_bulk(Carrier& carrier) {
  const std::uint64_t number = waiting_.extract(waiting_.begin()).value();
  bulk_sent_below_ = std::max(bulk_sent_below_, number + 1);
  Bulk& frame = bulk_.at(number);
  frame.carrier = &carrier;
  frame.borrowed = true;
  return {carrier, Envelope::Content::bulk, number, frame.header, frame.payload};
}

Carrier& Retransmitter::on_written(std::uint64_t number) {
  Bulk& frame = bulk_.at(number);
  frame.borrowed = false;
  return *frame.carrier;
}

void Retransmitter::on_acknowledged(std::uint32_t ordered_taken) {
  // An envelope that another has overtaken acknowledges less than we know, which wraps around.
  const std::uint32_t acknowledged =
      ordered_taken - static_cast<std::uint32_t>(ordered_acknowledged_);
  if (acknowledged == 0 || acknowledged > ordered_.size()) return;
  ordered_.erase(ordered_.begin(), ordered_.begin() + acknowledged);
  ordered_acknowledged_ += acknowledged;
  ordered_sent_ -= std::min<std::size_t>(ordered_sent_, acknowledged);
  ordered_setbacks_ = {};
}

std::optional<Retransmitter::Delivery> Retransmitter::on_delivered(std::uint64_t number) {
  const auto found = bulk_.find(number);
  if (found == bulk_.end() || std::exchange(found->second.delivered, true)) return std::nullopt;
  waiting_.erase(number);
  return Delivery{found->second.carrier, found->second.header.length};
}

std::optional<std::uint64_t> Retransmitter::release(std::uint64_t number) {
  const auto found = bulk_.find(number);
  if (found->second.borrowed || !found->second.delivered) return std::nullopt;
  return bulk_.extract(found).mapped().token;
}

Retransmitter::Loss Retransmitter::on_lost(const Carrier& carrier) {
  Loss loss;
  if (ordered_carrier_ == &carrier) {
    ordered_carrier_ = nullptr;
    loss.hopeful = ordered_.empty() || endures(ordered_setbacks_);
  }
  for (auto& [number, frame] : bulk_) {
    if (frame.carrier != &carrier) continue;
    frame.carrier = nullptr;
    frame.borrowed = false;
    if (frame.delivered) {
      loss.delivered.push_back(number);
    } else {
      waiting_.insert(number);
      resent_frames_ += 1;
      loss.hopeful = endures(frame.setbacks) && loss.hopeful;
    }
  }
  return loss;
}

void Retransmitter::disown_bulk() {
  static std::array<std::byte, max_slot_bytes> zeros;  // Not const, which would put it in the file.
  next_bulk_ = bulk_sent_below_;
  waiting_.erase(waiting_.lower_bound(next_bulk_), waiting_.end());
  std::erase_if(bulk_, [&](const auto& entry) {
    return entry.first >= next_bulk_ || entry.second.delivered;
  });
  // The other end counts on every number that was sent. So if such a frame is lost, one of the same
  // size goes in its place, which nobody reads.
  for (auto& [number, frame] : bulk_) {
    frame.header.kind = FrameKind::pong;
    frame.payload = zeros.data();
    frame.token.reset();
    frame.borrowed = false;
  }
}

bool Retransmitter::has_disowned_frames() const {
  return !bulk_.empty() && !bulk_.begin()->second.token;
}

bool Retransmitter::endures(Setbacks& setbacks) const {
  return std::exchange(setbacks.tick, ticks_) == ticks_ || ++setbacks.count < max_setbacks;
}

std::size_t Retransmitter::waiting_bytes() const {
  std::size_t bytes = 0;
  for (const std::uint64_t number : waiting_) bytes += bulk_.at(number).header.length;
  return bytes;
}

bool Retransmitter::take(const Envelope& envelope) {
  if (envelope.content == Envelope::Content::ordered && envelope.number == ordered_taken_) {
    ++ordered_taken_;
    return true;
  }
  if (envelope.content != Envelope::Content::bulk || envelope.number < bulk_taken_below_ ||
      !bulk_taken_.insert(envelope.number).second) {
    return false;
  }
  while (bulk_taken_.erase(bulk_taken_below_) > 0) ++bulk_taken_below_;
  return true;
}

}  // namespace ferrule
