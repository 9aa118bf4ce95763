add_subdirectory(mock)

add_library(cuda_test_bodies OBJECT declarations_test.cpp device_test.cpp ordered_test.cpp)
target_link_libraries(cuda_test_bodies PUBLIC ferrule_test_support cuda_headers ${CMAKE_DL_LIBS})

# The mock is loaded with the program, so it is the libcuda.so.1 that Ferrule then opens.
add_executable(ferrule_cuda_tests fault_test.cpp ordered_fault_test.cpp)
target_link_libraries(ferrule_cuda_tests PRIVATE cuda_mock cuda_test_bodies)
gtest_discover_tests(ferrule_cuda_tests TEST_PREFIX cuda. PROPERTIES TIMEOUT 300)

if(NOT FERRULE_SANITIZE)
  add_executable(ferrule_gpu_tests)
  target_link_libraries(ferrule_gpu_tests PRIVATE cuda_test_bodies)
  gtest_discover_tests(ferrule_gpu_tests TEST_PREFIX gpu. PROPERTIES LABELS gpu TIMEOUT 300)
endif()
