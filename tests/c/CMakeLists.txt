enable_language(C)

function(ferrule_add_c_test name program source)
  add_executable(${program} ${source})
  set_target_properties(${program} PROPERTIES C_STANDARD 99)
  if(FERRULE_SANITIZE)  # The library needs the sanitizer's C++ runtime.
    set_target_properties(${program} PROPERTIES LINKER_LANGUAGE CXX)
  endif()
  target_compile_options(${program} PRIVATE -pedantic)
  target_link_libraries(${program} PRIVATE ferrule::c)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

ferrule_add_c_test(c_api ferrule_c_test c_api_test.c)
ferrule_add_c_test(c_publishing ferrule_c_publishing_test publishing_test.c)
