#include "master/core/settlement.h"

#include <algorithm>
#include <map>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// The ranks that made one call in the same way.
struct Faction {
  int first_rank;
  const CallSummary* summary;
  std::size_t size;
};

constexpr std::size_t max_named = 3;

Doom explain_mismatch(const Epoch& epoch, std::vector<Faction>& factions) {
  std::stable_sort(factions.begin(), factions.end(),
                   [](const Faction& a, const Faction& b) { return a.size < b.size; });
  Doom doom{factions.front().summary->call, ErrorCode::mismatch, ""};
  for (const Faction& faction : factions) {
    // A peer that gave the call up for a cause outside it did not disagree: pass that cause on.
    const ErrorCode refusal = faction.summary->refusal;
    if (refusal != ErrorCode{} && refusal != ErrorCode::invalid_argument) doom.code = refusal;
  }
  if (factions.size() > max_named)
    factions.erase(factions.begin() + max_named - 1, factions.end() - 1);
  for (const Faction& faction : factions) {
    doom.reason += fmt::format(
        "{}{}{} {}", doom.reason.empty() ? "" : "; ", epoch.describe(faction.first_rank),
        faction.size > 1 ? fmt::format(" and {} more", faction.size - 1) : "",
        faction.summary->text);
  }
  return doom;
}

void find_mismatches(const Epoch& epoch, std::span<const Witness> witnesses,
                     std::map<std::uint64_t, Doom>& dooms) {
  std::map<std::uint64_t, std::vector<Faction>> calls;
  for (const auto& [rank, testimony] : witnesses) {
    for (const CallSummary& summary : testimony->started) {
      std::vector<Faction>& factions = calls[summary.call];
      const auto same = std::find_if(factions.begin(), factions.end(), [&](const Faction& faction) {
        return faction.summary->digest == summary.digest;
      });
      if (same == factions.end()) {
        factions.push_back({rank, &summary, 1});
      } else {
        ++same->size;
      }
    }
  }
  for (auto& [call, factions] : calls) {
    if (factions.size() > 1) dooms.emplace(call, explain_mismatch(epoch, factions));
  }
  for (const auto& [rank, testimony] : witnesses) {
    if (testimony->cause == Testimony::Cause::mismatch && !testimony->detail.empty()) {
      dooms.emplace(testimony->subject,
                    Doom{testimony->subject, ErrorCode::mismatch, testimony->detail});
    }
  }
}

/// A peer that still waits for an earlier call is not to blame for lacking a later one.
bool is_idle(const Testimony& testimony) {
  return std::all_of(testimony.started.begin(), testimony.started.end(),
                     [](const CallSummary& call) { return call.refusal != ErrorCode{}; });
}

Doom explain_timeout(const Epoch& epoch, std::span<const Witness> witnesses, const Witness& late,
                     Settlement& settlement) {
  const std::uint64_t call = late.testimony->subject;
  Doom doom{call, ErrorCode::timeout, fmt::format("it timed out on {}", epoch.describe(late.rank))};
  // One that waits for a message may be waiting for the peer that is really late.
  const bool someone_sits_still =
      std::any_of(witnesses.begin(), witnesses.end(), [&](const Witness& witness) {
        const Testimony& testimony = *witness.testimony;
        return testimony.made <= call && is_idle(testimony) && !testimony.messaging;
      });
  std::size_t absent = 0;
  for (const auto& [rank, testimony] : witnesses) {
    if (testimony->made > call) continue;
    if (is_idle(*testimony) && !(testimony->messaging && someone_sits_still)) {
      settlement.laggards.emplace_back(rank, call);
    }
    if (++absent > max_named) continue;
    doom.reason += fmt::format("; {} never made it, and its last call was {}", epoch.describe(rank),
                               testimony->last_call);
  }
  if (absent > max_named) doom.reason += fmt::format("; nor did {} more", absent - max_named);
  return doom;
}

}  // namespace

Settlement settle(const Epoch& epoch, std::span<const Witness> witnesses) {
  std::map<std::uint64_t, Doom> dooms;
  find_mismatches(epoch, witnesses, dooms);

  Settlement settlement;
  // Peers that disagree can each hold a "result" without having heard from the other.
  settlement.first_call = dooms.empty() ? UINT64_MAX : dooms.begin()->first;
  std::map<std::uint64_t, const KeptResult*> kept;
  for (const auto& [rank, testimony] : witnesses) {
    settlement.first_call = std::min(settlement.first_call, testimony->held);
    for (const KeptResult& result : testimony->results) kept.emplace(result.call, &result);
  }
  for (; kept.contains(settlement.first_call); ++settlement.first_call) {
    settlement.results.push_back(*kept[settlement.first_call]);
  }

  for (const Witness& witness : witnesses) {
    const std::uint64_t call = witness.testimony->subject;
    if (witness.testimony->cause == Testimony::Cause::timeout && call >= settlement.first_call &&
        !dooms.contains(call)) {
      dooms.emplace(call, explain_timeout(epoch, witnesses, witness, settlement));
    }
  }
  for (auto& [call, doom] : dooms) settlement.dooms.push_back(std::move(doom));
  return settlement;
}

}  // namespace ferrule
