# A user's project. It finds an installed Ferrule, or takes the source from a folder or from git.
cmake_minimum_required(VERSION 3.25)
project(consumer C CXX)

if(SOURCE_FOLDER)
  add_subdirectory(${SOURCE_FOLDER} ferrule EXCLUDE_FROM_ALL)
elseif(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(ferrule GIT_REPOSITORY ${GIT_URL} GIT_TAG ${GIT_TAG})
  FetchContent_MakeAvailable(ferrule)
else()
  find_package(ferrule 0.1 REQUIRED)
endif()

add_executable(trainer trainer.cpp)
target_link_libraries(trainer PRIVATE ferrule::ferrule)

add_executable(trainer-c trainer.c)
target_link_libraries(trainer-c PRIVATE ferrule::c)
