add_executable(ferrule-soak main.cpp peer.cpp reset.cpp supervisor.cpp trial.cpp)
target_include_directories(ferrule-soak PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ferrule-soak PRIVATE ferrule::ferrule fmt::fmt)
target_compile_definitions(ferrule-soak PRIVATE FERRULE_COMMAND="$<TARGET_FILE:ferrule_command>")
add_dependencies(ferrule-soak ferrule_command)

# The less time goes into filling and checking buffers, the more faults land inside a call.
set_source_files_properties(trial.cpp PROPERTIES COMPILE_OPTIONS -O3)

# An eviction without a fault fails the run, so the deadline leaves room for a loaded machine.
add_test(NAME soak
  COMMAND ferrule-soak --seconds 12 --fault-interval-ms 300 --peer-timeout-ms 2000)
# A peer that is killed later would never get to report a race in its exit status.
set_tests_properties(soak PROPERTIES TIMEOUT 180 ENVIRONMENT TSAN_OPTIONS=halt_on_error=1)

add_dependencies(ferrule-soak cuda_mock)
add_test(NAME soak.device
  COMMAND ferrule-soak --device --seed 2 --seconds 8 --fault-interval-ms 300 --peer-timeout-ms 2000)
set_tests_properties(soak.device PROPERTIES TIMEOUT 180
  ENVIRONMENT "TSAN_OPTIONS=halt_on_error=1;LD_LIBRARY_PATH=$<TARGET_FILE_DIR:cuda_mock>")
