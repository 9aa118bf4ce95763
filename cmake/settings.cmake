# Compiler settings for everything in this project.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ${PROJECT_IS_TOP_LEVEL})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# -O3 gains nothing here, since the hot loops are vectorised by hand, and it builds slower.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(FERRULE_WERROR)
  add_compile_options(-Werror)
endif()
if(FERRULE_SANITIZE)
  add_compile_options(-fsanitize=${FERRULE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_compile_definitions(FERRULE_SANITIZED _GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${FERRULE_SANITIZE})
endif()

# One folder of the library. Its objects go into libferrule.a.
function(ferrule_layer name)
  add_library(ferrule_${name} OBJECT ${ARGN})
  target_include_directories(ferrule_${name}
    PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(ferrule_${name} PUBLIC tl::expected)
endfunction()

# Optimising CLI11 takes half a minute, and speeds nothing up.
function(ferrule_parses_flags)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O0)
endfunction()
