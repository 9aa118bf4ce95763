set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS releases.py)
execute_process(COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/releases.py
  OUTPUT_VARIABLE releases COMMAND_ERROR_IS_FATAL ANY)

set(helpers ${PROJECT_SOURCE_DIR}/tests/docs:${PROJECT_SOURCE_DIR}/tests/examples)
foreach(release IN LISTS releases)
  foreach(part source binary wire)
    add_test(NAME release.${release}.${part}
      COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${part}_test.py --verbose)
    set_tests_properties(release.${release}.${part} PROPERTIES
      TIMEOUT 600 SKIP_REGULAR_EXPRESSION "\nOK \\(skipped="
      ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};RELEASE=${release};PYTHONPATH=${helpers}")
  endforeach()
  set_tests_properties(release.${release}.source PROPERTIES RESOURCE_LOCK install)
endforeach()
