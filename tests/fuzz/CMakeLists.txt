# The test of a target replays its earlier findings, and goes on from a fixed seed.
function(ferrule_fuzzer name runs max_input_bytes)
  add_executable(fuzz_${name} ${name}.cpp)
  target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(fuzz_${name} PRIVATE ferrule::ferrule fmt::fmt)
  target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)

  file(GLOB findings CONFIGURE_DEPENDS regressions/${name}/*)
  if(findings)
    list(JOIN findings , paths)
    set(replay -seed_inputs=${paths})
  endif()
  add_test(NAME fuzz.${name}
    COMMAND fuzz_${name} -seed=1 -runs=${runs} -max_len=${max_input_bytes} -len_control=0
            -entropic=0 -timeout=30 -malloc_limit_mb=64 -verbosity=0 ${replay})
  set_tests_properties(fuzz.${name} PROPERTIES TIMEOUT 120)
endfunction()

ferrule_fuzzer(codec 30000 256)
target_link_libraries(fuzz_codec PRIVATE ferrule_views)
ferrule_fuzzer(coordinator 4000 256)
ferrule_fuzzer(followers 3000 256)
ferrule_fuzzer(frames 1500 96)
ferrule_fuzzer(membership 6000 256)
ferrule_fuzzer(ports 2000 96)
ferrule_fuzzer(snapshots 10000 128)
ferrule_fuzzer(sparse 10000 256)
ferrule_fuzzer(streams 3000 128)
