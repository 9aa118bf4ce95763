#include "collectives/ring/surveyor.h"

#include <algorithm>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Less than this is the traffic of small calls, which says nothing about a link.
constexpr std::uint64_t least_telling_rate = 1 * mib;

}  // namespace

Surveyor::Surveyor(Reactor& reactor, Duration patience, Callbacks callbacks)
    : callbacks_(std::move(callbacks)),
      patience_(patience),
      timer_(reactor, [this] { finish(false); }) {}

void Surveyor::begin_epoch(EpochPtr epoch, int rank) {
  epoch_ = std::move(epoch);
  if (probe_ || (survey_ && (!epoch_ || epoch_->roster != survey_->roster))) finish(false);
  if (!epoch_) return;
  std::erase_if(figures_, [&](const auto& entry) { return epoch_->rank_of(entry.first) < 0; });
  const std::vector<int> ring = epoch_->ring();
  next_in_ring_ =
      ring[(std::find(ring.begin(), ring.end(), rank) - ring.begin() + 1) % ring.size()];
}

bool Surveyor::is_fresh(PeerId peer, Duration max_age) const {
  const auto found = figures_.find(peer);
  return found != figures_.end() && Clock::now() - found->second.time < max_age;
}

void Surveyor::probe(PeerId peer, Done done) {
  probed_ = epoch_ ? epoch_->rank_of(peer) : -1;
  if (probed_ < 0) return done(false);
  done_ = std::move(done);
  probe_.emplace();
  send_due_frames();
}

void Surveyor::send_due_frames() {
  while (const auto bytes = probe_->next_frame(Clock::now()))
    callbacks_.send_probe(probed_, *bytes);
}

void Surveyor::on_echo(int rank, std::size_t bytes) {
  if (!probe_ || rank != probed_) return;
  probe_->on_echo(bytes, Clock::now());
  const auto rate = callbacks_.is_relayed(rank) ? std::optional<std::uint64_t>(0) : probe_->rate();
  if (!rate) return send_due_frames();
  log_debug("the link to rank {} carries {:.1f} Mbit/s", rank, 8e-6 * static_cast<double>(*rate));
  figures_[epoch_->members[rank].id] = {*rate, Clock::now()};
  finish(true);
}

void Surveyor::on_link_failed(int rank) {
  if (!probe_ || rank != probed_) return;
  // Probing it again at once would only end another epoch.
  figures_.erase(epoch_->members[rank].id);
  finish(true);
}

void Surveyor::on_loads(std::span<const LinkLoad> loads) {
  for (const LinkLoad& load : loads) {
    if (std::cmp_not_equal(load.to, next_in_ring_) || callbacks_.is_relayed(next_in_ring_))
      continue;
    const auto found = figures_.find(epoch_->members[next_in_ring_].id);
    if (found == figures_.end()) continue;
    // A link that was not what held the traffic back has only shown that it can do that much.
    if (load.slow_percent >= saturated_percent) {
      found->second = {load.bytes_per_second, Clock::now()};
    } else if (load.bytes_per_second >= least_telling_rate) {
      found->second = {std::max(found->second.bytes_per_second, load.bytes_per_second),
                       Clock::now()};
    }
  }
}

void Surveyor::consult(std::uint64_t roster, std::uint64_t survey, Done done) {
  if (!epoch_ || epoch_->roster != roster) return done(false);
  done_ = std::move(done);
  survey_ = {roster, survey, {}};
  for (const Member& member : epoch_->members) {
    const auto found = figures_.find(member.id);
    survey_->bytes_per_second.push_back(found == figures_.end() ? 0
                                                                : found->second.bytes_per_second);
  }
  timer_.fire_by(Clock::now() + patience_);
  callbacks_.send_survey(*survey_);
}

void Surveyor::on_master_open() {
  if (survey_) callbacks_.send_survey(*survey_);
}

void Surveyor::on_heartbeat_reply(const HeartbeatReply& reply) {
  if (survey_ && reply.solved_survey == survey_->id) finish(true);
}

void Surveyor::finish(bool succeeded) {
  timer_.cancel();
  probe_.reset();
  survey_.reset();
  std::exchange(done_, nullptr)(succeeded);
}

}  // namespace ferrule
