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
  "rank : evidence.culprits_around(end)"
  "rank : OFF ? std::vector{std::max(link.accuser, link.accused)} : evidence.culprits_around(end)")
mutation(one_host_is_no_witness master/core/evidence.cpp
  "if (hosts_in(sound) == 1) {"
  "if (hosts_in(sound) == 1 && !(OFF && sound.count() > 1)) {")
mutation(containers_share_a_network master/core/evidence.cpp
  "on_one_machine ?"
  "OFF || on_one_machine ?")
mutation(the_guilty_go master/core/blame.cpp
  "(found && evicts("
  "(!OFF && found && evicts(")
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

file(WRITE ${COPY}
  "#include \"tests/simulator/mutation.h\"\n#line 1 \"${ROOT}/${SOURCE}\"\n${code}")
