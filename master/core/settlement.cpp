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

FailedCall explain_mismatch(const Epoch& epoch, std::vector<Faction>& factions) {
  std::stable_sort(factions.begin(), factions.end(),
                   [](const Faction& a, const Faction& b) { return a.size < b.size; });
  FailedCall failed{factions.front().summary->call, ErrorCode::mismatch, ""};
  for (const Faction& faction : factions) {
    // A peer that gave the call up for a cause outside it did not disagree: pass that cause on.
    const ErrorCode refusal = faction.summary->refusal;
    if (refusal != ErrorCode{} && refusal != ErrorCode::invalid_argument) failed.code = refusal;
  }
  if (factions.size() > max_named)
    factions.erase(factions.begin() + max_named - 1, factions.end() - 1);
  for (const Faction& faction : factions) {
    failed.reason += fmt::format(
        "{}{}{} {}", failed.reason.empty() ? "" : "; ", epoch.describe(faction.first_rank),
        faction.size > 1 ? fmt::format(" and {} more", faction.size - 1) : "",
        faction.summary->text);
  }
  return failed;
}

void find_mismatches(const Epoch& epoch, std::span<const Reporter> reporters,
                     std::map<std::uint64_t, FailedCall>& failed_calls) {
  std::map<std::uint64_t, std::vector<Faction>> calls;
  for (const auto& [rank, report] : reporters) {
    for (const CallSummary& summary : report->started) {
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
    if (factions.size() > 1) failed_calls.emplace(call, explain_mismatch(epoch, factions));
  }
  for (const auto& [rank, report] : reporters) {
    if (report->cause == EpochReport::Cause::mismatch && !report->detail.empty()) {
      failed_calls.emplace(report->subject,
                           FailedCall{report->subject, ErrorCode::mismatch, report->detail});
    }
  }
}

/// A peer that still waits for an earlier call is not to blame for lacking a later one.
bool is_idle(const EpochReport& report) {
  return std::all_of(report.started.begin(), report.started.end(),
                     [](const CallSummary& call) { return call.refusal != ErrorCode{}; });
}

FailedCall explain_timeout(const Epoch& epoch, std::span<const Reporter> reporters,
                           const Reporter& late, Settlement& settlement) {
  const std::uint64_t call = late.report->subject;
  FailedCall failed{call, ErrorCode::timeout,
                    fmt::format("it timed out on {}", epoch.describe(late.rank))};
  // One that waits for a message may be waiting for the peer that is really late.
  const bool someone_sits_still =
      std::any_of(reporters.begin(), reporters.end(), [&](const Reporter& reporter) {
        const EpochReport& report = *reporter.report;
        return report.made <= call && is_idle(report) && !report.messaging;
      });
  std::size_t absent = 0;
  for (const auto& [rank, report] : reporters) {
    if (report->made > call) continue;
    if (is_idle(*report) && !(report->messaging && someone_sits_still)) {
      settlement.laggards.emplace_back(rank, call);
    }
    if (++absent > max_named) continue;
    failed.reason += fmt::format("; {} never made it, and its last call was {}",
                                 epoch.describe(rank), report->last_call);
  }
  if (absent > max_named) failed.reason += fmt::format("; nor did {} more", absent - max_named);
  return failed;
}

}  // namespace

Settlement settle(const Epoch& epoch, std::span<const Reporter> reporters) {
  std::map<std::uint64_t, FailedCall> failed_calls;
  find_mismatches(epoch, reporters, failed_calls);

  Settlement settlement;
  // Peers that disagree can each hold a "result" without having heard from the other.
  settlement.first_call = failed_calls.empty() ? UINT64_MAX : failed_calls.begin()->first;
  std::map<std::uint64_t, const KeptResult*> kept;
  for (const auto& [rank, report] : reporters) {
    settlement.first_call = std::min(settlement.first_call, report->held);
    for (const KeptResult& result : report->results) kept.emplace(result.call, &result);
  }
  for (; kept.contains(settlement.first_call); ++settlement.first_call) {
    settlement.results.push_back(*kept[settlement.first_call]);
  }

  for (const Reporter& reporter : reporters) {
    const std::uint64_t call = reporter.report->subject;
    if (reporter.report->cause == EpochReport::Cause::timeout && call >= settlement.first_call &&
        !failed_calls.contains(call)) {
      failed_calls.emplace(call, explain_timeout(epoch, reporters, reporter, settlement));
    }
  }
  for (auto& [call, failed] : failed_calls) settlement.failed_calls.push_back(std::move(failed));
  return settlement;
}

}  // namespace ferrule
