# The `ferrule` command, and the views of a status that it shows. Neither is part of the library.
add_library(ferrule_views STATIC
  status/status_json.cpp status/status_layout.cpp status/status_metrics.cpp
  status/status_page.cpp status/status_table.cpp)
set_target_properties(ferrule_views PROPERTIES UNITY_BUILD ON)
target_include_directories(ferrule_views
  PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ferrule_views
  PUBLIC tl::expected fmt::fmt PRIVATE nlohmann_json::nlohmann_json)

# Debian describes cpp-httplib to pkg-config, and its own build describes it to CMake.
pkg_check_modules(cpp_httplib QUIET IMPORTED_TARGET cpp-httplib)
if(cpp_httplib_FOUND)
  set(http_library PkgConfig::cpp_httplib)
else()
  find_package(httplib REQUIRED)
  set(http_library httplib::httplib)
endif()

add_executable(ferrule_command main.cpp status/status_server.cpp)
set_target_properties(ferrule_command PROPERTIES OUTPUT_NAME ferrule)
target_compile_definitions(ferrule_command PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferrule_command
  PRIVATE ferrule_views ferrule::ferrule CLI11::CLI11 ${http_library})
ferrule_parses_flags(main.cpp status/status_server.cpp)
