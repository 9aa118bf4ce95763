add_executable(ferrule-simulator
  control_plane.cpp data_plane.cpp follower_master.cpp follower_network.cpp follower_process.cpp
  follower_trace.cpp judge_calls.cpp judge_peers.cpp links.cpp mailbox_judge.cpp mailbox_peer.cpp
  mailbox_scenario.cpp main.cpp peer.cpp publishing_judge.cpp publishing_roles.cpp
  publishing_scenario.cpp publishing_stage.cpp scenario.cpp sync_scenario.cpp sync_world.cpp
  trainer.cpp world.cpp)
add_executable(simulator_scripted_tests
  blame_test.cpp bundle_model.cpp bundle_test.cpp commit_test.cpp atlas_test.cpp
  scale_test.cpp scripted_test.cpp)
set(targets ferrule-simulator simulator_scripted_tests)

# A mutant is one of those programs with copies of these files, in which rules can be switched off.
# The linker takes the copies in place of the library's objects, which it cannot in a unity build.
if(NOT FERRULE_SANITIZE AND NOT CMAKE_UNITY_BUILD)
  add_library(simulator_mutations OBJECT)
  list(APPEND targets simulator_mutations)
  foreach(source collectives/runtime/mailbox.cpp collectives/protocol/ledger.cpp
                 collectives/protocol/membership.cpp master/core/blame.cpp master/core/evidence.cpp
                 master/core/group.cpp master/core/settlement.cpp master/core/directory.cpp
                 master/core/topic.cpp collectives/publishing/download.cpp
                 collectives/publishing/publication.cpp collectives/publishing/server.cpp
                 collectives/publishing/sources.cpp collectives/publishing/subscription.cpp)
    set(copy ${CMAKE_CURRENT_BINARY_DIR}/mutated/${source})
    add_custom_command(OUTPUT ${copy}
      COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DSOURCE=${source} -DCOPY=${copy}
              -P ${CMAKE_CURRENT_SOURCE_DIR}/mutations.cmake
      DEPENDS ${PROJECT_SOURCE_DIR}/${source} mutations.cmake VERBATIM)
    target_sources(simulator_mutations PRIVATE ${copy})
  endforeach()
  foreach(program ferrule-simulator simulator_scripted_tests)
    add_executable(${program}-mutant $<TARGET_OBJECTS:${program}>)
    add_dependencies(${program}-mutant ${program})
    target_link_libraries(${program}-mutant PRIVATE simulator_mutations)
  endforeach()
  target_link_libraries(simulator_scripted_tests-mutant PRIVATE GTest::gtest_main)
endif()

foreach(target ${targets})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE ferrule::ferrule fmt::fmt)
endforeach()
target_link_libraries(simulator_scripted_tests PRIVATE GTest::gtest_main)
gtest_discover_tests(simulator_scripted_tests TEST_PREFIX simulator. NO_PRETTY_VALUES
  PROPERTIES TIMEOUT 30)

function(simulator_test name)
  add_test(NAME simulator.${name} COMMAND ferrule-simulator ${ARGN})
  set_tests_properties(simulator.${name} PROPERTIES TIMEOUT 300)
endfunction()

# Seed 1999 has 1,024 peers.
if(FERRULE_SANITIZE)
  simulator_test(sweep --seeds 0..199)
else()
  simulator_test(sweep --seeds 0..3899 --cover)
endif()
simulator_test(a_contest_outlasts_a_verdict --seeds 74704)
simulator_test(a_host_that_cannot_dial --seeds 94302)
simulator_test(a_sick_relay_costs_no_healthy_member --seeds 9305 --seeds 9740 --seeds 10988)
simulator_test(a_relay_with_a_bad_link_is_passed_over --seeds 21218)
simulator_test(two_broken_hosts_cost_no_healthy_member --seeds 7796 --seeds 24175)
simulator_test(a_source_is_cut_off_midway --seeds 156520)
simulator_test(one_of_two_rival_verdicts_is_lost --seeds 125465 --seeds 201178 --seeds 816577
  --seeds 910100)
simulator_test(neither_rival_verdict_has_a_quorum --seeds 822994)
simulator_test(a_grace_delays_the_verdict --seeds 631183 --seeds 642841 --seeds 743981)
simulator_test(laggards_die_after_their_reports --seeds 369809 --seeds 471157)
simulator_test(a_pair_that_needs_two_relays --seeds 520942)
simulator_test(single_resets_add_up_to_a_sickness --seeds 449335)
simulator_test(determinism --seeds 0..29 --twice)

# With that rule of mutations.cmake taken out, the program's output must match `complaint`.
function(mutant_test rule complaint program)
  if(TARGET ${program}-mutant)
    add_test(NAME simulator.without.${rule} COMMAND ${program}-mutant ${ARGN})
    set_tests_properties(simulator.without.${rule} PROPERTIES
      TIMEOUT 300 ENVIRONMENT WITHOUT_RULE=${rule} PASS_REGULAR_EXPRESSION "${complaint}.*FAILED")
  endif()
endfunction()

# The seeds pass, and without the protocol's rule they break the judge's.
function(pinned_seeds rule seeds judge_rule)
  simulator_test(${rule} --seeds ${seeds})
  mutant_test(${rule} "seeds break ${judge_rule}\n" ferrule-simulator --seeds ${seeds})
endfunction()

pinned_seeds(a_waiting_peer_is_no_laggard 1710 eviction)
pinned_seeds(a_quorum_must_still_be_heard 2125 eviction)
pinned_seeds(a_successor_waits_two_timeouts 11919 eviction)
pinned_seeds(one_acknowledgement_counts_newcomers 14930 "split brain")
pinned_seeds(a_newcomer_is_blamed_first 127 blame)
pinned_seeds(a_burst_of_resets_is_waited_out 300549 eviction)
pinned_seeds(the_master_is_no_witness 183176 eviction)
pinned_seeds(a_quorum_must_hear_the_master 962551 eviction)
simulator_test(a_delayed_heartbeat_makes_no_quorum --seeds 470707 --seeds 663938)
pinned_seeds(a_slow_inquiry_is_repeated 645001 eviction)
pinned_seeds(a_link_remembers_its_relay 949034 eviction)
simulator_test(a_departure_ends_a_streak --seeds 182662)
pinned_seeds(broken_relays_are_no_witnesses 601046 eviction)
pinned_seeds(a_new_shard_voids_the_offers 14904 "whole revision")
pinned_seeds(only_a_later_edition_is_wanted 6460 forwards)
pinned_seeds(shards_keep_a_landmark 2416 starvation)
pinned_seeds(a_download_stays_with_its_source 199596 starvation)
pinned_seeds(nobody_waits_for_one_who_is_cut_off 652 "out of reach")

# The sweep passes these seeds.
mutant_test(a_delivery_is_remembered "seeds break exactly once\n" ferrule-simulator --seeds 0..49)
foreach(rule blame_needs_evidence one_host_is_no_witness containers_share_a_network)
  mutant_test(${rule} "seeds break eviction\n" ferrule-simulator --seeds 0..299)
endforeach()
mutant_test(the_guilty_go "seeds break blame\n" ferrule-simulator --seeds 0..299)
foreach(rule an_overtaken_receive_takes_no_other_message an_overtaken_message_gets_no_other_receive)
  mutant_test(${rule} "seeds break message order\n" ferrule-simulator --seeds 0..199)
endforeach()
function(topic_mutant_test rule judge_rule)
  mutant_test(${rule} "seeds break ${judge_rule}\n" ferrule-simulator --seeds 0..199)
endfunction()
topic_mutant_test(a_chunk_must_match_its_hash "whole revision")
topic_mutant_test(a_stamp_follows_the_edition "newest revision")
topic_mutant_test(an_outdated_edition_stays starvation)
topic_mutant_test(few_outdated_editions_stay memory)
topic_mutant_test(a_change_travels_as_a_patch patches)
topic_mutant_test(a_site_is_visited_once once)
topic_mutant_test(a_faster_rival_wins "own pace")

# Seeds find these too seldom, so scripted_test.cpp plays them.
mutant_test(void_calls_are_no_progress "progress: " simulator_scripted_tests
  --gtest_filter=*.VoidCallsAreNoProgress)
mutant_test(newcomers_alone_need_a_quorum "split brain: " simulator_scripted_tests
  --gtest_filter=*.NewcomersAloneNeedAQuorum)
mutant_test(unconfirmed_ancestors_still_count "split brain: " simulator_scripted_tests
  --gtest_filter=*.UnconfirmedAncestorsStillCount)
mutant_test(only_survivors_hold_ranges "result: " simulator_scripted_tests
  --gtest_filter=*.OnlySurvivorsHoldRanges)
mutant_test(a_deaf_peer_falls_silent "quiet master: " simulator_scripted_tests
  --gtest_filter=*.ADeafPeerFallsSilent)

function(sabotage_test name seeds rule)
  simulator_test(catches.${name} --seeds ${seeds} --sabotage ${name})
  set_tests_properties(simulator.catches.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "seeds break ${rule}\n.*FAILED")
endfunction()

sabotage_test(forge-votes 0..49 "one outcome")
sabotage_test(skip-restore 0..19 "restore")
sabotage_test(skip-halt 0..99 "result")
if(NOT FERRULE_SANITIZE)
  sabotage_test(strip-kept 0..999 "one outcome")
endif()
