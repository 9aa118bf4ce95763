set(same_flags "-DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE} -DFERRULE_WERROR=${FERRULE_WERROR} \
-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} \
-DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}")
foreach(case find_package cpack_and_pkg_config add_subdirectory fetch_content)
  add_test(NAME package.${case}
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/package_test.py Package.test_${case})
  set_tests_properties(package.${case} PROPERTIES
    TIMEOUT 900 ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};SAME_FLAGS=${same_flags}")
endforeach()
# Both write the build's list of installed files.
set_tests_properties(package.find_package package.cpack_and_pkg_config PROPERTIES RESOURCE_LOCK install)
