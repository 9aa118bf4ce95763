add_subdirectory(mock)

add_library(cuda_test_bodies OBJECT declarations_test.cpp device_test.cpp ordered_test.cpp)
target_link_libraries(cuda_test_bodies PUBLIC ferrule_test_support cuda_headers ${CMAKE_DL_LIBS})

# The mock is loaded with the program, so it is the libcuda.so.1 that Ferrule then opens.
add_executable(ferrule_cuda_tests
  fault_test.cpp mock_test.cpp ordered_fault_test.cpp resources_test.cpp)
target_link_libraries(ferrule_cuda_tests PRIVATE cuda_mock cuda_test_bodies)
gtest_discover_tests(ferrule_cuda_tests TEST_PREFIX cuda. PROPERTIES TIMEOUT 300)
# The tests that hold a stream would hang on a GPU if they freed or pinned memory meanwhile.
add_test(NAME cuda.blocking_calls COMMAND ferrule_cuda_tests --gtest_filter=Device.*Stream*)
set_tests_properties(cuda.blocking_calls PROPERTIES
  TIMEOUT 300 ENVIRONMENT MOCK_CUDA_TRAPS=blocking_calls)

if(NOT FERRULE_SANITIZE)
  add_test(NAME cuda.ordered_under_traps COMMAND ferrule_cuda_tests --gtest_filter=Ordered.*)
  set_tests_properties(cuda.ordered_under_traps PROPERTIES
    TIMEOUT 300 ENVIRONMENT MOCK_CUDA_TRAPS=blocking_calls,one_queue)

  add_executable(ferrule_gpu_tests no_driver_test.cpp)
  target_link_libraries(ferrule_gpu_tests PRIVATE cuda_test_bodies)
  gtest_discover_tests(ferrule_gpu_tests TEST_PREFIX gpu. PROPERTIES LABELS gpu TIMEOUT 300)

  add_test(NAME cuda.kit COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/kit/kit_test.py)
  set_tests_properties(cuda.kit PROPERTIES TIMEOUT 300 ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
