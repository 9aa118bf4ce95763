# libnccl.so.2. It holds the whole of Ferrule, and exports NCCL's functions alone.
add_library(ferrule_nccl SHARED
  comm.cpp configured.cpp device.cpp failure.cpp group.cpp handles.cpp interfaces.cpp lifecycle.cpp
  masters.cpp meeting.cpp operations.cpp operators.cpp queries.cpp refusals.cpp settings.cpp
  unique_id.cpp)
# It has a folder of its own, so that it replaces NCCL only where a user asks for that.
set_target_properties(ferrule_nccl PROPERTIES
  OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/nccl
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(ferrule_nccl PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(ferrule_nccl PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferrule_nccl PRIVATE ferrule fmt::fmt PkgConfig::xxhash)
# Its threads and its exit handler outlive a `dlclose`. Its calls to its own functions must not
# reach another NCCL in the same process.
target_link_options(ferrule_nccl PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# NCCL has each function under a second name, by which a profiler that wraps the first calls it.
foreach(source abi.h refusals.cpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(REGEX MATCHALL " nccl[A-Za-z0-9]+\\(|REFUSE\\(nccl[A-Za-z0-9]+" functions "${text}")
  list(TRANSFORM functions REPLACE ".*(nccl[A-Za-z0-9]+).*" "LINKER:--defsym=p\\1=\\1")
  target_link_options(ferrule_nccl PRIVATE ${functions})
endforeach()
