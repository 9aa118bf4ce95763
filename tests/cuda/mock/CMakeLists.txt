add_library(cuda_mock SHARED
  call.cpp capture.cpp context.cpp memory.cpp queue.cpp stream.cpp transfer.cpp)
target_include_directories(cuda_mock PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(cuda_mock PUBLIC cuda_headers PRIVATE Threads::Threads)
# Its threads outlive a dlclose.
target_link_options(cuda_mock PRIVATE LINKER:-z,nodelete)
# A program that links it then keeps it, even where LD_LIBRARY_PATH leads to a real driver.
target_link_options(cuda_mock INTERFACE LINKER:--disable-new-dtags)
set_target_properties(cuda_mock PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/mock UNITY_BUILD ON)
if(FERRULE_SANITIZE MATCHES undefined AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # Ferrule declares the driver's enumerations as `int`, which this check takes for another type.
  target_compile_options(cuda_mock PRIVATE -fno-sanitize=function)
endif()
