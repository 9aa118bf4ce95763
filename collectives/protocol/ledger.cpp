#include "collectives/protocol/ledger.h"

#include <algorithm>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

using Cause = EpochReport::Cause;

/// Peers that disagree on a call may each wait for the other to speak first. So a call that takes
/// this long is announced to the next rank, and somewhere two neighbours differ.
constexpr std::chrono::milliseconds announce_after{50};

constexpr Terms void_terms{0, false};

std::span<const KeptRange> kept_of(const Epoch& verdict, std::uint64_t call) {
  for (const Repair& repair : verdict.repairs) {
    if (repair.call == call) return repair.kept;
  }
  return {};
}

}  // namespace

void Ledger::submit(std::shared_ptr<Call> call, TimePoint now) {
  if (failed_) {
    return call->finish(make_error(failed_->code, "{}: {}", call->name(), failed_->message),
                        nullptr);
  }
  ++unfinished_;
  last_name_ = call->name();
  earliest_deadline_ = std::min(earliest_deadline_, call->deadline);
  entries_.push({.call = std::move(call), .name = last_name_});
  if (epoch_) screen(entries_.size() - 1);
  advance(now);
}

/// Makes the call void if it is known that it must not run.
void Ledger::screen(std::size_t index) {
  const Call* call = entries_[index].call.get();
  const auto failed = failed_calls_.extract(first_ + index);
  if (call == nullptr) return;
  if (call->refusal) {
    make_void(index, *call->refusal, nullptr);
  } else if (failed) {
    make_void(index, failed.mapped().first, failed.mapped().second);
  } else if (const auto allowed = call->policy.may_run_among(*epoch_); !allowed) {
    make_void(index, allowed.error(), epoch_);
  }
}

void Ledger::make_void(std::size_t index, Error cause, const EpochPtr& epoch) {
  finish(entries_[index], in_context(index, cause), epoch);
  entries_[index].failure = std::move(cause);
}

void Ledger::finish(Entry& entry, Result<void> outcome, const EpochPtr& epoch) {
  if (--unfinished_ == 0) earliest_deadline_ = never;
  std::exchange(entry.call, nullptr)->finish(std::move(outcome), epoch);
}

Error Ledger::in_context(std::size_t index, const Error& cause) const {
  if (!epoch_) return make_error(cause.code, "{}: {}", entries_[index].name, cause.message);
  return make_error(cause.code, "{} #{} in group {}: {}", entries_[index].name, first_ + index,
                    epoch_->group, printable(cause.message));
}

void Ledger::on_held(std::uint64_t call, TimePoint now) {
  if (frozen_) return;
  entries_[call - first_].held = true;
  advance(now);
}

void Ledger::on_frame(int rank, const FrameHeader& header, TimePoint now) {
  if (frozen_ || header.call < first_) return;
  const std::uint64_t index = header.call - first_;
  const bool is_vote = header.kind == FrameKind::vote;
  if (index > 2 * call_window || (is_vote && !voting_.awaits(header.wave))) {
    return freeze(Cause::link_failed, rank, "it sent a vote that cannot be");
  }
  const Voting::Votes vote = is_vote ? Voting::Votes{1} << header.wave : 0;
  if (index >= started_) {
    Heard& heard = heard_.try_emplace(header.call, Heard{header.digest}).first->second;
    heard.votes |= vote;
    if (heard.digest != header.digest) freeze(Cause::mismatch, header.call);
  } else if (entries_[index].terms.digest != header.digest) {
    freeze(Cause::mismatch, header.call);
  } else {
    entries_[index].votes_heard |= vote;
    advance(now);
  }
}

void Ledger::advance(TimePoint now) {
  for (bool progress = true; progress && !frozen_;) {
    while (held_ < started_ && entries_[held_].held) ++held_;
    for (std::size_t index = 0; index < held_; ++index) vote(index);
    progress = false;
    while (!frozen_ && commit_next()) progress = true;
    while (!frozen_ && start_next(now)) progress = true;
  }
}

bool Ledger::start_next(TimePoint now) {
  if (started_ == entries_.size() || started_ == call_window) return false;
  const auto runs_alone = [&](std::size_t index) {
    const Call* call = entries_[index].call.get();
    return call != nullptr && call->ends_epoch;
  };
  if (started_ > 0 && (runs_alone(0) || runs_alone(started_))) return false;

  const std::size_t index = started_++;
  Entry& entry = entries_[index];
  if (entry.call) {
    entry.call->number = first_ + index;
    if (const auto allowed = entry.call->policy.may_start_in(*epoch_)) {
      entry.terms = entry.call->prepare(*epoch_);
    } else {
      make_void(index, allowed.error(), epoch_);
    }
  }
  if (!entry.call) entry.terms = void_terms;
  entry.held = !entry.call;
  announce_at_ = std::min(announce_at_, now + announce_after);
  if (const auto heard = heard_.extract(first_ + index)) {
    entry.votes_heard = heard.mapped().votes;
    if (heard.mapped().digest != entry.terms.digest) freeze(Cause::mismatch, first_ + index);
  }
  if (entry.call && !frozen_) entry.call->start();
  return true;
}

/// A vote says that its sender, and all whose votes it needed, hold this call and all before it.
void Ledger::vote(std::size_t index) {
  Entry& entry = entries_[index];
  if (entry.terms.early) return;
  for (; entry.votes_cast < voting_.casts.size(); ++entry.votes_cast) {
    const Voting::Cast& cast = voting_.casts[entry.votes_cast];
    if ((cast.after & ~entry.votes_heard) != 0) return;
    send(cast.rank, FrameKind::vote, index, cast.number);
  }
}

void Ledger::send(int rank, FrameKind kind, std::size_t index, std::uint32_t vote_number) {
  io_.send(rank, {.kind = kind,
                  .call = first_ + index,
                  .digest = entries_[index].terms.digest,
                  .wave = vote_number});
}

bool Ledger::commit_next() {
  if (held_ == 0) return false;
  Entry& entry = entries_.front();
  std::optional<KeptResult>& kept = kept_[first_ % call_window];
  if (entry.terms.early) {
    const auto result = entry.call->result();
    if (!kept) kept.emplace();
    kept->call = first_;
    kept->bytes.assign(reinterpret_cast<const char*>(result.data()), result.size());
    // This one commits by the verdict, which also brings the newcomers or the ring.
    if (entry.call->ends_epoch) freeze(*entry.call->ends_epoch, first_);
    if (frozen_) return false;
  } else if (entry.votes_heard != voting_.awaited) {
    return false;
  } else {
    kept.reset();
  }
  const bool succeeded = entry.call != nullptr;
  if (succeeded) finish(entry, {}, epoch_);
  entries_.pop();
  ++first_;
  --started_;
  --held_;
  fruitful_ = fruitful_ || succeeded;
  // Last, since it may throw, and a call without its undo data must count as committed by then.
  if (succeeded) io_.release(first_ - 1);
  return true;
}

TimePoint Ledger::next_tick() const {
  return frozen_ ? never : std::min(announce_at_, earliest_deadline_);
}

void Ledger::tick(TimePoint now) {
  if (frozen_) return;
  if (announce_at_ <= now) {
    announce_at_ = never;
    const auto peers = static_cast<int>(epoch_->members.size());
    for (std::size_t index = 0; index < started_ && peers > 1; ++index) {
      if (!std::exchange(entries_[index].announced, true)) {
        send((rank_ + 1) % peers, FrameKind::announce, index, 0);
      }
    }
  }
  if (earliest_deadline_ > now) return;
  recompute_deadline();
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Call* call = entries_[index].call.get();
    if (call != nullptr && call->deadline <= now) return freeze(Cause::timeout, first_ + index);
  }
}

void Ledger::recompute_deadline() {
  earliest_deadline_ = never;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Call* call = entries_[index].call.get();
    if (call != nullptr) earliest_deadline_ = std::min(earliest_deadline_, call->deadline);
  }
}

void Ledger::freeze(Cause cause, std::uint64_t subject, std::string detail) {
  if (std::exchange(frozen_, true)) return;
  grounds_ = {.cause = cause, .subject = subject, .detail = std::move(detail)};
  // The verdict goes by the report, so no input may be overwritten after it.
  for (std::size_t index = 0; index < started_; ++index) {
    if (Resumption* resumption = entries_[index].resumption()) {
      resumption->add_finished(io_.halt(first_ + index));
    }
  }
}

EpochReport Ledger::epoch_report() const {
  EpochReport report = grounds_;
  report.epoch = epoch_->id;
  report.held = first_ + held_;
  report.made = first_ + entries_.size();
  report.last_call = last_call();
  report.fruitful = fruitful_;
  for (std::size_t index = 0; index < started_; ++index) {
    const Entry& entry = entries_[index];
    report.started.push_back(
        {first_ + index, entry.terms.digest,
         entry.call ? entry.call->describe()
                    : fmt::format("gave up {} ({})", entry.name, entry.failure.message),
         entry.call ? ErrorCode{} : entry.failure.code});
  }
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Resumption* resumption = entries_[index].resumption();
    if (resumption != nullptr && !resumption->finished().empty()) {
      report.progress.push_back({first_ + index, resumption->finished()});
    }
  }
  for (const std::optional<KeptResult>& kept : kept_) {
    if (kept) report.results.push_back(*kept);
  }
  return report;
}

std::string Ledger::last_call() const {
  if (!epoch_ || last_name_.empty()) return "none";
  return fmt::format("{} #{}", last_name_, first_ + entries_.size() - 1);
}

bool Ledger::can_adopt(const Epoch& epoch, PeerId self) const {
  if (!epoch_) return true;
  if (!frozen_ || epoch.first_call < first_ || epoch.first_call - first_ > started_) return false;
  for (std::size_t index = held_; index < epoch.first_call - first_; ++index) {
    const Entry& entry = entries_[index];
    const auto fits = [&](const KeptResult& result) {
      return result.call == first_ + index && result.bytes.size() == entry.call->result().size();
    };
    if (!entry.terms.early || std::none_of(epoch.results.begin(), epoch.results.end(), fits)) {
      return false;
    }
  }
  for (std::size_t index = epoch.first_call - first_; index < entries_.size(); ++index) {
    const Resumption* resumption = entries_[index].resumption();
    if (resumption && !resumption->agrees_with(kept_of(epoch, first_ + index), epoch, self)) {
      return false;
    }
  }
  return true;
}

void Ledger::take_repairs(const Epoch& verdict) {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Resumption* resumption = entries_[index].resumption();
    if (resumption != nullptr && first_ + index >= verdict.first_call) {
      resumption->keep(kept_of(verdict, first_ + index));
    }
  }
}

void Ledger::commit_by(const Epoch& verdict) {
  if (!epoch_) first_ = verdict.first_call;
  for (const KeptResult& result : verdict.results) {
    if (result.call < first_ + held_ || result.call >= verdict.first_call) continue;
    const auto place = entries_[result.call - first_].call->result();
    result.bytes.copy(reinterpret_cast<char*>(place.data()), place.size());
  }
  for (; first_ < verdict.first_call; ++first_, --started_) {
    Entry entry = entries_.pop();
    if (entry.call) finish(entry, {}, epoch_);
  }
}

void Ledger::adopt(EpochPtr epoch, int rank, TimePoint now) {
  commit_by(*epoch);
  voting_ = Voting::of(*epoch, rank);
  epoch_ = std::move(epoch);
  rank_ = rank;
  for (const FailedCall& failed : epoch_->failed_calls) {
    if (failed.call >= first_)
      failed_calls_.try_emplace(failed.call, Error{failed.code, failed.reason}, epoch_);
  }
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    screen(index);
    Entry& entry = entries_[index];
    if (const Call* call = entry.call.get()) {
      const auto allowed =
          call->policy.may_carry_over(*epoch_, index < started_, call->deadline <= now);
      if (!allowed) make_void(index, allowed.error(), epoch_);
    }
    entry = {std::move(entry.call), entry.name, std::move(entry.failure)};
  }
  started_ = held_ = 0;
  heard_.clear();
  kept_ = {};
  frozen_ = fruitful_ = false;
  advance(now);
}

void Ledger::fail_all(const Error& error) {
  failed_ = error;
  frozen_ = true;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].call) make_void(index, error, nullptr);
  }
  entries_ = {};
}

}  // namespace ferrule
