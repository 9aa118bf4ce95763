enable_language(C)

add_executable(ferrule_nccl_tests
  arguments.c collectives.c failures.c harness.c main.c membership.c settings.c streams.c values.c)
target_compile_definitions(ferrule_nccl_tests PRIVATE _GNU_SOURCE)
target_include_directories(ferrule_nccl_tests PRIVATE ${PROJECT_SOURCE_DIR})
# The mock only lends its symbols to the linker. With no path to it in the program, the loader takes
# the machine's driver unless LD_LIBRARY_PATH says otherwise.
add_dependencies(ferrule_nccl_tests cuda_mock)
target_link_libraries(ferrule_nccl_tests PRIVATE
  ferrule_nccl cuda_headers $<TARGET_FILE:cuda_mock> Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(ferrule_nccl_tests PRIVATE LINKER:--enable-new-dtags)
set_target_properties(ferrule_nccl_tests PROPERTIES C_STANDARD 11
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN/../lib/nccl)
if(FERRULE_SANITIZE)  # The library needs the sanitizer's C++ runtime.
  set_target_properties(ferrule_nccl_tests PROPERTIES LINKER_LANGUAGE CXX)
endif()

function(ferrule_add_nccl_test name traps)
  add_test(NAME nccl.${name} COMMAND ${ARGN})
  set(environment LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib/mock MOCK_CUDA_TRAPS=${traps}
    TSAN_OPTIONS=atexit_sleep_ms=0)  # Otherwise each of the many processes sleeps for a second.
  set_tests_properties(nccl.${name} PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")
endfunction()

ferrule_add_nccl_test(cases "" ferrule_nccl_tests)
ferrule_add_nccl_test(cases_under_traps one_queue,blocking_calls ferrule_nccl_tests)
ferrule_add_nccl_test(outside_master "" Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/outside_master_test.py
  $<TARGET_FILE:ferrule_command> $<TARGET_FILE:ferrule_nccl_tests>)
if(NOT FERRULE_SANITIZE)
  ferrule_add_nccl_test(abi "" Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/abi_test.py
    ${CMAKE_CXX_COMPILER} $<TARGET_FILE:ferrule_nccl> ${NCCL_HEADERS} ${CUDA_HEADERS})
endif()
