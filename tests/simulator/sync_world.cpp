#include "tests/simulator/sync_world.h"

#include <algorithm>

namespace ferrule::simulator {
namespace {

constexpr std::chrono::seconds sync_timeout{10};
constexpr std::uint64_t max_sync_events = 100'000;

Error failure(ErrorCode code) { return {code, "simulated"}; }

}  // namespace

// On a peer's thread.

void SyncWorld::Peer::live() {
  {
    std::unique_lock lock(world_.mutex_);
    turn_.wait(lock, [this] { return world_.running_ == this; });
  }
  const auto note = [this](auto done, auto total) { progress.emplace_back(done, total); };
  outcome =
      sync_state(*this, *tensors, history,
                 {strategy, sync_timeout, sync_timeout, nullptr, passes_on, admissions, note});
  const std::lock_guard lock(world_.mutex_);
  world_.running_ = nullptr;
  world_.returned_.notify_one();
}

void SyncWorld::Peer::yield() {
  if (can_run()) return;
  std::unique_lock lock(world_.mutex_);
  world_.running_ = nullptr;
  world_.returned_.notify_one();
  turn_.wait(lock, [this] { return world_.running_ == this; });
}

bool SyncWorld::Peer::can_run() const {
  if (outcome) return false;
  if (meeting_) return killed || meeting_->outcome.has_value();
  return killed || messages_.empty() || messages_.front().outcome.has_value();
}

int SyncWorld::Peer::rank() const {
  return static_cast<int>(std::find(view_.begin(), view_.end(), id) - view_.begin());
}

Result<std::vector<Claim>> SyncWorld::Peer::gather(const Claim& own, Duration /*timeout*/) {
  ++gathers;
  unhashed_ = own.unhashed != 0;
  meeting_ = Meeting{own};
  yield();
  return std::exchange(meeting_, {})->outcome.value_or(failure(ErrorCode::outcome_unknown));
}

Result<void> SyncWorld::Peer::broadcast(std::span<std::byte> bytes, int root,
                                        Duration /*timeout*/) {
  meeting_ = Meeting{{}, bytes, view_[root]};
  yield();
  const auto met =
      std::exchange(meeting_, {})->outcome.value_or(failure(ErrorCode::outcome_unknown));
  return met ? Result<void>() : met.error();
}

void SyncWorld::Peer::send(std::span<const std::byte> bytes, int to, TimePoint deadline) {
  messages_.push_back(
      {true, {const_cast<std::byte*>(bytes.data()), bytes.size()}, view_[to], round_, deadline});
}

void SyncWorld::Peer::receive(std::span<std::byte> bytes, int from, TimePoint deadline) {
  messages_.push_back({false, bytes, view_[from], round_, deadline});
}

Result<void> SyncWorld::Peer::finish_oldest() {
  yield();
  Result<void> result = messages_.front().outcome.value_or(failure(ErrorCode::outcome_unknown));
  messages_.pop_front();
  return result;
}

// On the world's.

void SyncWorld::resume(Peer& peer) {
  std::unique_lock lock(mutex_);
  running_ = &peer;
  peer.turn_.notify_one();
  returned_.wait(lock, [this] { return running_ == nullptr; });
}

bool SyncWorld::run(Faults faults) {
  for (Peer& peer : peers) {
    for (const Peer& other : peers) peer.view_.push_back(other.id);
    peer.thread_ = std::thread([&peer] { peer.live(); });
  }
  while (++events < max_sync_events && step(faults)) {
  }
  bool ended = true;
  for (Peer& peer : peers) {
    if (!peer.outcome) {
      ended = false;
      peer.killed = true;
      resume(peer);
    }
    peer.thread_.join();
  }
  return ended;
}

bool SyncWorld::step(Faults& faults) {
  const std::size_t first = random_() % peers.size();
  if (faults.kills > 0 && random_() % 24 == 0 && !peers[first].outcome) {
    --faults.kills;
    peers[first].killed = true;
  }
  if (faults.deadline_passes && random_() % 40 == 0) now_ += sync_timeout;
  for (std::size_t turn = 0; turn < peers.size(); ++turn) {
    Peer& peer = peers[(first + turn) % peers.size()];
    if (!peer.can_run()) {
      if (move_message(peer, faults)) return true;
      continue;
    }
    resume(peer);
    return true;
  }
  if (hold_meeting()) return true;
  // Time runs on for a message whose other end has timed out.
  return faults.deadline_passes && std::any_of(peers.begin(), peers.end(), [](const Peer& peer) {
           return !peer.messages_.empty();
         });
}

bool SyncWorld::hold_meeting() {
  std::vector<int> members;
  std::vector<Claim> claims;
  for (const Peer& peer : peers) {
    if (peer.gone()) continue;
    if (!peer.meeting_) return false;
    members.push_back(peer.id);
    claims.push_back(peer.meeting_->claim);
  }
  if (members.empty()) return false;
  ++rounds_;
  const int root = peers[members[0]].meeting_->root;
  for (const int id : members) {
    Peer::Meeting& meeting = *peers[id].meeting_;
    if (meeting.root != root) return false;
    if (std::exchange(peers[id].view_, members) != members) {
      meeting.outcome = failure(ErrorCode::peer_lost);
      continue;
    }
    meeting.outcome = claims;
    peers[id].round_ = rounds_;
    if (root < 0 || id == root) continue;
    const auto source = peers[root].meeting_->bytes;
    if (source.size() != meeting.bytes.size()) return false;
    std::copy(source.begin(), source.end(), meeting.bytes.begin());
  }
  return true;
}

/// Ends one of the peer's messages, if one can end.
bool SyncWorld::move_message(Peer& peer, Faults& faults) {
  for (Peer::Message& message : peer.messages_) {
    if (message.outcome) continue;
    Peer& partner = peers[message.partner];
    if (partner.gone() || message.deadline <= now_) {
      // A receive that fails leaves its buffer unspecified.
      if (!message.sending && !message.bytes.empty() && random_() % 2 == 0) {
        message.bytes[random_() % message.bytes.size()] ^= std::byte{0x55};
      }
      message.outcome = failure(partner.gone() ? ErrorCode::peer_lost : ErrorCode::timeout);
      return true;
    }
    const auto other = std::find_if(
        partner.messages_.begin(), partner.messages_.end(), [&](const Peer::Message& candidate) {
          return !candidate.outcome && candidate.partner == peer.id &&
                 candidate.sending != message.sending && candidate.round == message.round;
        });
    if (other == partner.messages_.end()) continue;
    const auto [from, to] = message.sending ? std::pair(message.bytes, other->bytes)
                                            : std::pair(other->bytes, message.bytes);
    if (from.size() != to.size()) {
      message.outcome = other->outcome = failure(ErrorCode::mismatch);
      return true;
    }
    std::copy(from.begin(), from.end(), to.begin());
    const bool is_chunk = to.size() == peer.tensors->chunk_bytes;
    if (is_chunk) {
      const Peer& sender = message.sending ? peer : partner;
      Peer& receiver = message.sending ? partner : peer;
      receiver.sources.insert(sender.id);
      receiver.fetched_unhashed = receiver.fetched_unhashed || sender.unhashed_;
    }
    // As if the donor's memory had changed since it was hashed.
    if (faults.corruptions > 0 && is_chunk && random_() % 4 == 0) {
      --faults.corruptions;
      to[0] ^= std::byte{1};
    }
    message.outcome = other->outcome = Result<void>();
    return true;
  }
  return false;
}

}  // namespace ferrule::simulator
