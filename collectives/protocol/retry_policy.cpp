#include "collectives/protocol/retry_policy.h"

#include "engine/base/diagnostics.h"

namespace ferrule {

Result<void> RetryPolicy::validate() const {
  if (keeps_input || !retries()) return {};
  return invalid("an in-place call cannot be retried with `restore` off: its input would be gone");
}

Result<void> RetryPolicy::may_run_among(const Epoch& epoch) const {
  if ((retries() && !needs_same_members) || epoch.roster == believed_roster()) return {};
  return Error{ErrorCode::peer_lost, epoch.change};
}

Result<void> RetryPolicy::may_carry_over(const Epoch& epoch, bool had_started,
                                         bool timed_out) const {
  if (timed_out) return Error{ErrorCode::timeout, "it timed out"};
  if (!epoch.impasse.reason.empty()) return Error{ErrorCode::unreachable, epoch.impasse.reason};
  if (had_started && !keeps_input) {
    return Error{ErrorCode::interrupted, "it was interrupted, and `restore` is off"};
  }
  return {};
}

Result<void> RetryPolicy::may_start_in(const Epoch& epoch) const {
  if (epoch.roster == believed_roster()) return {};
  if (has_parts) {
    return make_error(ErrorCode::peer_lost, "it has a part for each rank, and {}", epoch.change);
  }
  if (root && root_in(epoch) < 0) {
    return make_error(ErrorCode::peer_lost, "its root, {}, is gone", believed->describe(*root));
  }
  return {};
}

int RetryPolicy::root_in(const Epoch& epoch) const {
  if (!root) return 0;
  return epoch.roster == believed_roster() ? *root : epoch.rank_of(believed->members[*root].id);
}

}  // namespace ferrule
