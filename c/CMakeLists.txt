ferrule_layer(c boundary.cpp membership.cpp operations.cpp options.cpp publishing.cpp state.cpp
  telemetry.cpp)
set_target_properties(ferrule_c PROPERTIES UNITY_BUILD ON)

# For programs in other languages. It holds the whole library, and exports the C functions alone.
add_library(ferrule_shared SHARED $<TARGET_OBJECTS:ferrule_c>)
add_library(ferrule::c ALIAS ferrule_shared)
set_target_properties(ferrule_shared PROPERTIES
  OUTPUT_NAME ferrule_c EXPORT_NAME c VERSION ${PROJECT_VERSION} SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(ferrule_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ferrule_shared PRIVATE ferrule)
target_link_options(ferrule_shared PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
