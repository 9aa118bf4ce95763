#include <algorithm>

#include "tests/simulator/judge.h"

namespace ferrule::simulator {
namespace {

bool left_between(PeerId peer, const EpochRecord& earlier, const EpochRecord& later) {
  for (const EpochRecord* record = &later; record != &earlier; record = record->parent) {
    if (record->leavers.contains(peer)) return true;
  }
  return false;
}

/// Whether the members of `later` must have the same outcome. A peer that leaves in good order
/// hands on its successes, but the rest are free to run without it what it gave up.
bool binds(const History::Outcome& outcome, const EpochRecord& later) {
  if (!later.descends_from(*outcome.epoch)) return false;
  return outcome.final || std::any_of(outcome.peers.begin(), outcome.peers.end(), [&](PeerId peer) {
           return later.epoch->rank_of(peer) >= 0 ||
                  (outcome.fingerprint != 0 && left_between(peer, *outcome.epoch, later));
         });
}

}  // namespace

bool EpochRecord::descends_from(const EpochRecord& other) const {
  const EpochRecord* record = this;
  while (record->epoch->number > other.epoch->number) record = record->parent;
  return record == &other;
}

void Judge::on_submit(Dossier& peer, const std::shared_ptr<ModelCall>& call) {
  if (peer.unfinished.empty()) peer.last_progress = world_.now();
  peer.unfinished.push_back(call);
  if (peer.unfinished.size() > call_window) world_.count(Counter::call_beyond_window);
  if (peer.epoch == nullptr) return;
  call->position = peer.made++;
  note_position(peer, *call);
}

void Judge::note_position(const Dossier& peer, const ModelCall& call) {
  world_.trace(peer.process->name, "calls {} #{}{}{}", call.name(), call.position,
               call.arguments.retry ? ", retry" : "", call.deviant ? ", wrongly" : "");
  History::Position& position = peer.epoch->history->positions[call.position];
  if (call.believed) {
    position.oldest_belief = std::min(position.oldest_belief, call.policy.believed_roster());
    position.newest_belief = std::max(position.newest_belief, call.policy.believed_roster());
  }
  if (call.resumption) position.inputs[peer.id] = call.input;
  position.deviant = position.deviant || call.deviant;
  position.earliest_deadline = std::min(position.earliest_deadline, call.deadline);
  position.last_made = world_.now();
}

void Judge::on_start(Dossier& peer, ModelCall& call) {
  const std::string& name = peer.process->name;
  if (call.number != call.position) {
    fail("order", "{} runs its call #{} as #{}", name, call.position, call.number);
  }
  if (call.buffer != call.input) {
    fail("restore", "{} runs call #{} again on an input that is overwritten", name, call.number);
  }
  if (!call.arguments.retry && call.believed->roster != peer.epoch->epoch->roster) {
    fail("belief", "{} runs call #{} among other members than it believes", name, call.number);
  }
  ++call.attempts;
  call.held = false;
  const bool is_broadcast = call.arguments.collective == Collective::broadcast;
  if (is_broadcast && peer.epoch->epoch->members[call.root].id != peer.id) return;
  EpochRecord::Attempt& attempt = peer.epoch->attempts[mix(call.number, call.digest)];
  ++attempt.contributions;
  attempt.result = call.combine(attempt.result, call.input);
}

void Judge::on_finish(Dossier& peer, const ModelCall& call, bool is_out) {
  const Result<void>& outcome = *call.outcome;
  world_.trace(peer.process->name, "ends {} #{}: {}", call.name(), call.position,
               outcome ? "success" : std::string_view(outcome.error().message));
  check_deadline(peer, call);
  if (!outcome && call.arguments.restore && call.buffer != call.input) {
    fail("restore", "call #{} failed on {} with its input overwritten", call.position,
         peer.process->name);
  }
  if (outcome) {
    check_agreement(peer, call, check_success(peer, call));
  } else if (!is_out) {
    check_failure(peer, call);
    check_agreement(peer, call, 0);
  } else if (outcome.error().code == ErrorCode::outcome_unknown) {
    world_.count(Counter::failed_outcome_unknown);
  } else if (peer.epoch != nullptr) {
    fail("cause", "{} is out, and yet claims to know: {}", peer.process->name,
         outcome.error().message);
  }
  peer.last_progress = world_.now();
  if (std::erase_if(peer.unfinished, [&](const auto& other) { return other.get() == &call; }) ==
      0) {
    fail("one outcome", "{} ends call #{} twice", peer.process->name, call.position);
  }
}

/// Returns what must be the same on all survivors.
std::uint64_t Judge::check_success(Dossier& peer, const ModelCall& call) {
  EpochRecord& reported = epochs_.at(call.learned->id);
  const std::vector<Member>& members = reported.epoch->members;
  const EpochRecord::Attempt& attempt = reported.attempts[mix(call.position, call.digest)];
  const Collective collective = call.arguments.collective;
  const bool has_result =
      !call.resumption && (collective != Collective::reduce || members[call.root].id == peer.id);
  const std::size_t needed = collective == Collective::broadcast ? 1 : members.size();
  if (has_result && (attempt.contributions != needed ||
                     (collective != Collective::barrier && call.buffer != attempt.result))) {
    fail("result", "call #{} on {} is not the result of the contributors that it reports",
         call.position, peer.process->name);
  }
  check_one_leader(reported);
  reported.committed = true;
  peer.last_success = world_.now();

  if (&reported != peer.epoch) {
    world_.count(call.held ? Counter::commit_by_verdict : Counter::commit_from_kept_result);
  } else {
    world_.count(call.early() ? Counter::commit_early : Counter::commit_by_votes);
    if (!peer.attached) world_.count(Counter::commit_without_master);
  }
  if (call.attempts > 1) {
    world_.count(call.policy.believed_roster() == reported.epoch->roster
                     ? Counter::commit_rerun_same_members
                     : Counter::commit_retried_other_members);
  }
  if (call.arguments.small_broadcast) world_.count(Counter::commit_early_broadcast);
  return mix(mix(reported.epoch->id, call.digest), call.resumption ? check_ranges(peer, call) : 1);
}

/// Each word must be the sum over the contributors of its range, which include all who committed.
std::uint64_t Judge::check_ranges(const Dossier& peer, const ModelCall& call) {
  const auto& inputs = peer.epoch->history->positions.at(call.position).inputs;
  const auto origins = call.resumption->origins();
  std::uint64_t fingerprint = 1;
  std::size_t word = 0;
  for (const Resumption::Origin& origin : origins) {
    const auto contributes = [&](const Member& one) { return origin.epoch->rank_of(one.id) >= 0; };
    if (origin.offset != word || !std::ranges::all_of(call.learned->members, contributes)) break;
    for (; word < origin.end(); ++word) {
      std::uint64_t sum = 0;
      for (const Member& member : origin.epoch->members) {
        sum += ModelCall::input_word(inputs.at(member.id), word);
      }
      if (call.words.at(word) != sum) break;
      fingerprint = mix(fingerprint, origin.epoch->roster);
    }
  }
  if (word != call.words.size()) {
    fail("result", "word {} of call #{} on {} is not that of the contributors that it reports",
         word, call.position, peer.process->name);
  }
  if (origins.size() > 1) world_.count(Counter::commit_with_mixed_contributors);
  if (!call.resumption->kept().empty() && call.policy.believed_roster() == call.learned->roster) {
    world_.count(Counter::commit_resumed_same_members);
  }
  return fingerprint;
}

void Judge::check_one_leader(const EpochRecord& record) {
  History& history = *record.history;
  if (history.tip == nullptr || record.descends_from(*history.tip)) {
    history.tip = &record;
  } else if (!history.tip->descends_from(record)) {
    if (!history.false_death) {
      fail("split brain", "calls have committed in the rival epochs {} and {} of group {}",
           history.tip->epoch->number, record.epoch->number, record.epoch->group);
    }
    // Counted once for each seed.
    world_.counters[static_cast<std::size_t>(Counter::known_limit_false_death)] = 1;
  }
}

/// A call fails only for a cause that its error names, and that is true.
void Judge::check_failure(const Dossier& peer, const ModelCall& call) {
  const History::Position& position = peer.epoch->history->positions.at(call.position);
  const bool may_differ = position.deviant || position.oldest_belief < position.newest_belief;
  const auto expect = [&](bool is_true, Counter counter) {
    if (!is_true)
      fail("cause", "{} has no ground for {}", peer.process->name, call.outcome->error().message);
    world_.count(counter);
  };
  switch (call.outcome->error().code) {
    case ErrorCode::invalid_argument:
      return expect(call.refusal.has_value(), Counter::failed_refused);
    case ErrorCode::mismatch:
      return expect(may_differ, Counter::failed_mismatch);
    case ErrorCode::timeout:
      return expect(position.earliest_deadline <= world_.now(), Counter::failed_timeout);
    case ErrorCode::unreachable:
      return expect(peer.epoch->history->had_impasse, Counter::failed_unreachable);
    case ErrorCode::interrupted:
      return expect(!call.policy.keeps_input || position.deviant, Counter::failed_interrupted);
    default:
      return expect(call.outcome->error().code == ErrorCode::peer_lost &&
                        position.oldest_belief < peer.epoch->epoch->roster &&
                        (!call.arguments.retry || call.has_root() || position.deviant),
                    Counter::failed_peer_lost);
  }
}

void Judge::check_agreement(const Dossier& peer, const ModelCall& call, std::uint64_t fingerprint) {
  // Only a peer that returned early can be ahead of what the others are able to learn.
  const bool final = fingerprint != 0 && (!call.early() || call.learned != peer.epoch->epoch);
  const History::Outcome ours{fingerprint, peer.epoch, final, {peer.id}};
  std::vector<History::Outcome>& outcomes = peer.epoch->history->positions[call.position].outcomes;
  bool recorded = false;
  for (History::Outcome& theirs : outcomes) {
    if (theirs.fingerprint == fingerprint) {
      if (theirs.epoch != peer.epoch) continue;
      theirs.peers.push_back(peer.id);
      recorded = true;
    } else if (binds(theirs, *peer.epoch) || binds(ours, *theirs.epoch)) {
      fail("one outcome", "{} and {} differ on call #{}", peer.process->name,
           dossier(theirs.peers.front()).process->name, call.position);
    } else {
      world_.count(Counter::differing_outcomes_of_the_evicted);
    }
  }
  if (!recorded) outcomes.push_back(ours);
}

void Judge::check_deadline(const Dossier& peer, const ModelCall& call) const {
  if (call.deadline == never) return;
  if (world_.now() > std::max(call.deadline + peer_timeout + 1s, peer.process->frozen_until)) {
    fail("deadline", "call #{} outlives its bound on {}", call.position, peer.process->name);
  }
}

}  // namespace ferrule::simulator
