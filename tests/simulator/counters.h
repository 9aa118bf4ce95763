// What a run counts, to show that each fault and each way of recovering really occurred.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ferrule::simulator {

#define FERRULE_SIMULATOR_COUNTERS(X)     \
  X(fault_kill)                           \
  X(fault_power_loss)                     \
  X(fault_freeze)                         \
  X(fault_abort)                          \
  X(fault_leave)                          \
  X(fault_delay)                          \
  X(fault_partition)                      \
  X(fault_one_way_partition)              \
  X(fault_link_reset)                     \
  X(fault_link_stall)                     \
  X(fault_bad_pair)                       \
  X(fault_failing_newcomer)               \
  X(fault_mismatched_call)                \
  X(fault_refused_call)                   \
  X(fault_short_timeout)                  \
  X(fault_never_calls)                    \
  X(fault_line_reset)                     \
  X(fault_master_isolated)                \
  X(fault_master_freeze)                  \
  X(fault_master_restart)                 \
  X(fault_between_verdicts)               \
  X(fault_second_master)                  \
  X(fault_address_change)                 \
  X(sick_black_hole)                      \
  X(sick_silent)                          \
  X(sick_resetting)                       \
  X(sick_undialable)                      \
  X(sick_cannot_dial)                     \
  X(sick_flaky)                           \
  X(sick_unseen)                          \
  X(seeds_with_a_sick_host)               \
  X(epochs_with_a_bypass)                 \
  X(epochs_with_several_sites)            \
  X(epochs_with_a_member_as_relay)        \
  X(epochs_with_the_master_as_relay)      \
  X(failed_unreachable)                   \
  X(commit_early)                         \
  X(commit_by_votes)                      \
  X(commit_by_verdict)                    \
  X(commit_from_kept_result)              \
  X(commit_rerun_same_members)            \
  X(commit_retried_other_members)         \
  X(commit_without_master)                \
  X(commit_early_broadcast)               \
  X(commit_resumed_same_members)          \
  X(commit_with_mixed_contributors)       \
  X(repairs)                              \
  X(repairs_after_a_second_death)         \
  X(repairs_after_a_master_restart)       \
  X(call_beyond_window)                   \
  X(input_restored)                       \
  X(failed_peer_lost)                     \
  X(failed_mismatch)                      \
  X(failed_refused)                       \
  X(failed_timeout)                       \
  X(failed_interrupted)                   \
  X(failed_outcome_unknown)               \
  X(epochs)                               \
  X(epochs_of_one)                        \
  X(epochs_by_successor)                  \
  X(epochs_with_rival_verdicts)           \
  X(verdicts_relayed_by_successor)        \
  X(newcomers_admitted)                   \
  X(peers_left)                           \
  X(peers_detached)                       \
  X(peers_gave_up)                        \
  X(evicted_dead)                         \
  X(evicted_silent)                       \
  X(evicted_for_link)                     \
  X(evicted_newcomer_for_link)            \
  X(evicted_laggard)                      \
  X(evicted_on_return)                    \
  X(differing_outcomes_of_the_evicted)    \
  X(seeds_with_several_groups)            \
  X(seeds_with_1024_peers)                \
  X(sync_succeeded)                       \
  X(sync_from_older_revision)             \
  X(sync_joiner_left)                     \
  X(sync_passed_on_in_site)               \
  X(sync_moved_while_hashing)             \
  X(sync_left_invalid)                    \
  X(sync_failed_no_state)                 \
  X(sync_failed_mismatch)                 \
  X(sync_failed_timeout)                  \
  X(message_fault_link_reset)             \
  X(message_fault_death)                  \
  X(message_fault_join)                   \
  X(message_frame_lost)                   \
  X(message_delivered)                    \
  X(message_from_any_rank)                \
  X(message_to_oneself)                   \
  X(message_from_newcomer)                \
  X(message_moved_again)                  \
  X(message_timed_out_moving)             \
  X(message_send_overtaken)               \
  X(message_receive_overtaken)            \
  X(message_failed_timeout)               \
  X(message_failed_peer_lost)             \
  X(message_failed_mismatch)              \
  X(follower_fault_join)                  \
  X(follower_fault_subscriber_death)      \
  X(follower_fault_freeze)                \
  X(follower_fault_slow_link)             \
  X(follower_fault_wire_reset)            \
  X(follower_fault_corrupt_frame)         \
  X(follower_fault_line_reset)            \
  X(follower_fault_master_restart)        \
  X(follower_fault_publisher_death)       \
  X(follower_fault_trainer_restart)       \
  X(follower_fault_replaced_while_frozen) \
  X(follower_fault_clock_behind)          \
  X(follower_outran_a_round_trip)         \
  X(follower_feed_grew)                   \
  X(follower_dialled_back)                \
  X(follower_met_at_the_relay)            \
  X(follower_dismissed)                   \
  X(follower_patches)                     \
  X(follower_turned_down)                 \
  X(follower_rival_asked)                 \
  X(follower_frame_refused)               \
  X(follower_editions_held)               \
  X(follower_revisions_skipped)           \
  X(follower_took_a_lower_revision)       \
  X(follower_outlived_the_publisher)      \
  X(follower_failed_mismatch)             \
  X(follower_failed_unreachable)          \
  X(known_limit_false_death)

enum class Counter : std::uint8_t {
#define FERRULE_ENUMERATOR(name) name,
  FERRULE_SIMULATOR_COUNTERS(FERRULE_ENUMERATOR)
#undef FERRULE_ENUMERATOR
};

inline constexpr std::array counter_names{
#define FERRULE_NAME(name) std::string_view(#name),
    FERRULE_SIMULATOR_COUNTERS(FERRULE_NAME)
#undef FERRULE_NAME
};

using Counters = std::array<std::uint64_t, counter_names.size()>;

inline std::string_view name_of(Counter counter) {
  return counter_names[static_cast<std::size_t>(counter)];
}

}  // namespace ferrule::simulator
