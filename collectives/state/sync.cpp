#include "collectives/state/sync.h"

#include <algorithm>

#include "collectives/state/replica.h"
#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

using std::chrono::milliseconds;

/// Downloads that may fail for another reason than the loss of a donor.
constexpr int max_failed_downloads = 2;
/// Up to this size, hashing a state takes about as long as the round that putting it off may cost.
constexpr std::size_t max_eagerly_hashed_chunks = 8;

/// What a peer allows for hashing that is still to come, which is 1 GB/s.
constexpr std::chrono::duration<std::uint64_t, std::nano> slowest_hash_per_byte{1};

class Sync {
 public:
  Sync(SyncIo& io, Tensors& tensors, SyncHistory& history, const SyncSettings& settings)
      : io_(io),
        tensors_(tensors),
        history_(history),
        settings_(settings),
        began_(io.now()),
        replica_(io, tensors, ChunkAccess(settings.lease), settings.progress),
        hashing_time_(replica_.hashes().state_bytes() * slowest_hash_per_byte) {
    const bool has_synced = std::any_of(history.begin(), history.end(), [](const auto& entry) {
      return entry.second.standing == Standing::synced;
    });
    const SyncRecord& record = history[tensors.layout_digest];
    newest_seen_ = record.newest_seen;
    const bool expects_download = !tensors.valid || record.standing != Standing::synced ||
                                  record.admissions != settings.admissions;
    if (!expects_download ||
        replica_.hashes().state_bytes() <= max_eagerly_hashed_chunks * tensors.chunk_bytes) {
      replica_.hashes().of_state();
      hashing_time_ = std::max(hashing_time_, io.now() - began_);
    } else {
      waits_for_hashing_ = true;
    }
    // Another `SharedState` on the torn memory must not pass for the run's.
    if (record.torn && tensors.valid) return;
    standing_ = std::max(record.standing, has_synced ? Standing::synced_other : Standing::joiner);
  }

  Result<SyncReport> run() {
    Result<bool> done = false;
    while (done ? !*done : done.error().code == ErrorCode::peer_lost) done = round();
    history_[tensors_.layout_digest] = done ? SyncRecord{Standing::synced, tensors_.revision}
                                            : SyncRecord{standing_, newest_seen_, !tensors_.valid};
    history_[tensors_.layout_digest].admissions = settings_.admissions;
    if (!done) return done.error();
    const Hash hash = replica_.hashes().of_state();
    if (const auto read = ChunkAccess(settings_.lease).finish(); !read) return read.error();
    SyncReport report{.revision = tensors_.revision,
                      .hash = hash.low + hash.high,
                      .duration = io_.now() - began_};
    if (newest_seen_ > tensors_.revision) report.lost_revision = newest_seen_;
    replica_.report(report);
    return report;
  }

 private:
  [[nodiscard]] Claim claim() {
    ChunkHashes& hashes = replica_.hashes();
    const bool hashed = hashes.knows_state();
    const auto timeout = std::chrono::ceil<milliseconds>(settings_.timeout).count();
    return {.hash = hashed ? hashes.of_state() : Hash(),
            .sample = hashes.sample(),
            .revision = tensors_.revision,
            .newest_seen = newest_seen_,
            .layout_digest = tensors_.layout_digest,
            .layout_bytes = static_cast<std::uint32_t>(tensors_.layout.size()),
            .timeout_ms = static_cast<std::uint32_t>(std::min<std::int64_t>(timeout, UINT32_MAX)),
            .standing = standing_,
            .strategy = settings_.strategy,
            .valid = tensors_.valid,
            .has_own_tensors = tensors_.shared_chunks < tensors_.chunks.size(),
            .out_of_time = io_.now() >= deadline_,
            .gave_up = failed_downloads_ >= max_failed_downloads,
            .passes_on = settings_.passes_on,
            .unhashed = !hashed};
  }

  /// How long a collective waits for the others, who may be downloading or hashing.
  [[nodiscard]] Duration patience() const {
    if (deadline_ == never) {
      return settings_.timeout + (waits_for_hashing_ ? hashing_time_ : Duration());
    }
    return std::max(deadline_ - io_.now(), Duration()) + settings_.grace + hashing_time_;
  }

  /// True once all members have the state.
  Result<bool> round() {
    const auto claims = io_.gather(claim(), patience());
    if (!claims) return claims.error();
    const Decision decision = decide(*claims, io_);
    // The time for the downloads starts with the first round that can have any.
    const bool sets_deadline = deadline_ == never && decision.must_hash.empty();
    for (const Claim& other : *claims) {
      if (other.layout_digest == tensors_.layout_digest) {
        newest_seen_ = std::max(newest_seen_, other.newest_seen);
      }
      if (sets_deadline) {
        deadline_ = std::min(deadline_, io_.now() + milliseconds(other.timeout_ms));
      }
    }
    if (sets_deadline && std::ranges::any_of(*claims, &Claim::unhashed)) deadline_ += hashing_time_;
    if (!decision.must_hash.empty()) {
      // One whose hash is not needed yet has to wait for the others anyway.
      if (tensors_.valid) replica_.hashes().of_state();
      waits_for_hashing_ = true;
      return false;
    }
    if (decision.winner < 0) {
      return Error{ErrorCode::no_state, "sync: no member has a valid state that it may send"};
    }
    if (!decision.refusal.ranks.empty()) return refuse(decision, *claims);

    const Claim& winner = (*claims)[decision.winner];
    newest_seen_ = std::max(newest_seen_, winner.revision);
    if (is_current((*claims)[io_.rank()], winner)) adopt(winner);
    for (const Download& download : decision.downloads) {
      if (download.receiver == io_.rank()) {
        fetch(download, winner);
      } else if (std::count(download.donors.begin(), download.donors.end(), io_.rank()) > 0) {
        replica_.serve(download, deadline_);
      }
    }
    return decision.downloads.empty();
  }

  /// From here on this peer speaks for the winner, also if that dies.
  void adopt(const Claim& winner) {
    tensors_.revision = winner.revision;
    standing_ = std::max(standing_, winner.effective_standing());
  }

  void fetch(const Download& download, const Claim& winner) {
    const auto fetched = replica_.fetch(download, winner, deadline_);
    if (fetched) return adopt(winner);
    const ErrorCode code = fetched.error().code;
    if (code == ErrorCode::peer_lost || code == ErrorCode::timeout) return;
    ++failed_downloads_;
    last_failure_ = fetched.error().message;
  }

  Result<bool> refuse(const Decision& decision, std::span<const Claim> claims) {
    const auto& [cause, ranks, fails_for_all] = decision.refusal;
    const bool refused = std::count(ranks.begin(), ranks.end(), io_.rank()) > 0;
    const int subject = refused && !fails_for_all ? io_.rank() : ranks.front();
    const std::string who = io_.describe(subject);
    const std::string winner = io_.describe(decision.winner);
    Error error{ErrorCode::mismatch};
    if (cause == Refusal::Cause::layout) {
      const auto wanted = layout_of(decision.winner, claims);
      if (!wanted) return wanted.error();
      const auto given = fails_for_all ? layout_of(subject, claims) : tensors_.layout;
      if (!given) return given.error();
      error.message = describe_difference(*given, who, *wanted, winner);
    } else if (cause == Refusal::Cause::send_only) {
      error.message = fmt::format("{} is send-only, and its state lost to revision {} of {}", who,
                                  claims[decision.winner].revision, winner);
    } else if (cause == Refusal::Cause::gave_up) {
      error.message = fmt::format("the downloads of {} keep failing{}{}", who,
                                  subject == io_.rank() ? ": " : "",
                                  subject == io_.rank() ? last_failure_ : "");
    } else {
      error = make_error(ErrorCode::timeout, "{} did not get the state in time", who);
    }
    if (fails_for_all) return make_error(error.code, "sync: {}", error.message);
    if (!refused) return false;
    io_.leave();
    return make_error(error.code, "sync: {}; this peer has left the group", error.message);
  }

  /// Collective.
  Result<std::string> layout_of(int rank, std::span<const Claim> claims) {
    std::string layout = tensors_.layout;
    layout.resize(std::min<std::size_t>(claims[rank].layout_bytes, max_layout_bytes));
    const auto sent = io_.broadcast(std::as_writable_bytes(std::span(layout)), rank, patience());
    if (!sent) return sent.error();
    return layout;
  }

  SyncIo& io_;
  Tensors& tensors_;
  SyncHistory& history_;
  const SyncSettings& settings_;
  TimePoint began_;
  Replica replica_;
  Duration hashing_time_;
  bool waits_for_hashing_ = false;  // Others may hash their states while this peer does not.
  TimePoint deadline_ = never;      // Of the downloads, once a round has set it.
  Standing standing_ = Standing::joiner;
  std::uint64_t newest_seen_ = 0;
  int failed_downloads_ = 0;
  std::string last_failure_;
};

}  // namespace

Result<SyncReport> sync_state(SyncIo& io, Tensors& tensors, SyncHistory& history,
                              const SyncSettings& settings) {
  return Sync(io, tensors, history, settings).run();
}

}  // namespace ferrule
