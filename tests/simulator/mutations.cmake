# Copies ${ROOT}/${SOURCE} to ${COPY}, with a switch around each rule that is listed here.
cmake_minimum_required(VERSION 3.25)
file(READ ${ROOT}/${SOURCE} code)

# `text` must occur once in `source`. In its replacement, OFF is true while the rule is taken out.
function(mutation rule source text replacement)
  if(NOT source STREQUAL SOURCE)
    return()
  endif()
  string(FIND "${code}" "${text}" first)
  string(FIND "${code}" "${text}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "The mutation ${rule} needs this text exactly once in ${source}:\n"
                        "  ${text}\nAdapt it in ${CMAKE_CURRENT_LIST_FILE}.")
  endif()
  string(REPLACE OFF "without(\"${rule}\")" replacement "${replacement}")
  string(REPLACE "${text}" "${replacement}" code "${code}")
  set(code "${code}" PARENT_SCOPE)
endfunction()

mutation(void_calls_are_no_progress collectives/protocol/ledger.cpp
  "fruitful_ || succeeded"
  "fruitful_ || succeeded || OFF")
mutation(a_waiting_peer_is_no_laggard master/core/settlement.cpp
  "if (is_idle(*report) &&"
  "if ((OFF || is_idle(*report)) &&")
mutation(a_quorum_must_still_be_heard master/core/group.cpp
  "|| !lively_quorum(now)) return never;"
  "|| !(OFF ? has_quorum([&](int rank) { return !departures.contains(rank); }) \
            : lively_quorum(now))) return never;")
mutation(a_successor_waits_two_timeouts master/core/group.cpp
  "overdue_at = now + 2 *"
  "overdue_at = now + (OFF ? 1 : 2) *")
mutation(one_acknowledgement_counts_newcomers master/core/group.cpp
  "acknowledgements_ > 0"
  "(!OFF && acknowledgements_ > 0)")
mutation(newcomers_alone_need_a_quorum master/core/group.cpp
  "|| only_newcomers_remain()) {"
  "|| (!OFF && only_newcomers_remain())) {")
mutation(unconfirmed_ancestors_still_count master/core/group.cpp
  ".electorates = electorates()"
  ".electorates = OFF ? std::vector<Electorate>() : electorates()")
mutation(only_survivors_hold_ranges master/core/group.cpp
  "{ return departures.contains(one.rank); }"
  "{ return !OFF && departures.contains(one.rank); }")
mutation(a_newcomer_is_blamed_first master/core/blame.cpp
  "return hearing_->uninitiated &&"
  "return !OFF && hearing_->uninitiated &&")
mutation(blame_needs_evidence master/core/blame.cpp
  "rank : evidence."
  "rank : OFF ? std::vector{std::max(link.accuser, link.accused)} : evidence.")
mutation(a_burst_of_resets_is_waited_out master/core/blame.cpp
  "has_lasted(1)"
  "(OFF || has_lasted(1))")
mutation(the_master_is_no_witness master/core/evidence.cpp
  "|| has_own_link(other)"
  "|| OFF || has_own_link(other)")
mutation(one_host_is_no_witness master/core/evidence.cpp
  "if (hosts_in(sound) == 1) {"
  "if (hosts_in(sound) == 1 && !(OFF && sound.count() > 1)) {")
mutation(containers_share_a_network master/core/evidence.cpp
  "on_one_machine ?"
  "OFF || on_one_machine ?")
mutation(the_guilty_go master/core/blame.cpp
  "(!spared && evicts("
  "(!OFF && !spared && evicts(")
mutation(a_slow_inquiry_is_repeated master/core/blame.cpp
  "found && gives_second_chance("
  "!OFF && found && gives_second_chance(")
mutation(a_link_remembers_its_relay master/core/blame.cpp
  "{rank, partner, between}"
  "OFF ? epoch.way_between(rank, partner) : Way{rank, partner, between}")
mutation(broken_relays_are_no_witnesses master/core/evidence.cpp
  "!hinges_on_outsiders(other, suspect)"
  "(OFF || !hinges_on_outsiders(other, suspect))")
mutation(a_quorum_must_hear_the_master master/core/group.cpp
  "now - seats_[rank].reached < 3 * timeout / 4"
  "(OFF || now - seats_[rank].reached < 3 * timeout / 4)")
mutation(a_deaf_peer_falls_silent collectives/protocol/membership.cpp
  "answered_ ? heartbeat_at_"
  "OFF || answered_ ? heartbeat_at_")
mutation(a_delivery_is_remembered collectives/runtime/mailbox.cpp
  "if (word != accepted) answers_"
  "if (!OFF && word != accepted) answers_")
mutation(an_overtaken_receive_takes_no_other_message collectives/runtime/mailbox.cpp
  "if (matcher_.overtaken("
  "if (!OFF && matcher_.overtaken(")
mutation(an_overtaken_message_gets_no_other_receive collectives/runtime/mailbox.cpp
  "has_send && matcher_.overtaken("
  "!OFF && has_send && matcher_.overtaken(")
mutation(a_chunk_must_match_its_hash collectives/publishing/download.cpp
  "block->hash != snapshot.manifest.hashes[index]"
  "(!OFF && block->hash != snapshot.manifest.hashes[index])")
mutation(a_new_shard_voids_the_offers master/core/directory.cpp
  "if (follow.shards > 1) {"
  "if (!OFF && follow.shards > 1) {")
mutation(only_a_later_edition_is_wanted collectives/publishing/subscription.cpp
  "return edition.sequence > held_.sequence &&"
  "return edition.sequence > (OFF ? 0 : held_.sequence) &&")
mutation(a_stamp_follows_the_edition collectives/publishing/publication.cpp
  "told_.edition.sequence + 1"
  "OFF ? 0 : told_.edition.sequence + 1")
mutation(shards_keep_a_landmark collectives/publishing/publication.cpp
  "++reign_ <= longest_reign"
  "!OFF && ++reign_ <= longest_reign")
mutation(an_outdated_edition_stays collectives/publishing/server.cpp
  "!kept.contains(order.wish.sequence)"
  "OFF || !kept.contains(order.wish.sequence)")
mutation(few_outdated_editions_stay collectives/publishing/server.cpp
  "kept.size() > max_outdated_editions"
  "!OFF && kept.size() > max_outdated_editions")
mutation(a_change_travels_as_a_patch collectives/publishing/server.cpp
  "block.patches_from(chunk.base)"
  "OFF ? nullptr : block.patches_from(chunk.base)")
mutation(a_site_is_visited_once master/core/topic.cpp
  "sites.emplace(each.site,"
  "sites.emplace(OFF ? std::string_view() : each.site,")
mutation(a_faster_rival_wins collectives/publishing/sources.cpp
  "in_trial_ && ranked.size() > 1"
  "!OFF && in_trial_ && ranked.size() > 1")
mutation(a_download_stays_with_its_source collectives/publishing/sources.cpp
  "chosen == 0 ||"
  "OFF || chosen == 0 ||")
mutation(nobody_waits_for_one_who_is_cut_off collectives/publishing/subscription.cpp
  "is_cut_off() ? sequence_limit"
  "!OFF && is_cut_off() ? sequence_limit")

file(WRITE ${COPY}
  "#include \"tests/simulator/mutation.h\"\n#line 1 \"${ROOT}/${SOURCE}\"\n${code}")
