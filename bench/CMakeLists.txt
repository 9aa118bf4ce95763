# Flags, data, timing and output, the same for every library that is measured.
add_library(ferrule_bench_harness STATIC
  harness/children.cpp harness/data.cpp harness/measure.cpp harness/options.cpp harness/report.cpp)
target_include_directories(ferrule_bench_harness
  PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ferrule_bench_harness
  PUBLIC fmt::fmt
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
ferrule_parses_flags(harness/options.cpp)

add_library(ferrule_bench_backend OBJECT
  backends/ferrule/device_backend.cpp backends/ferrule/ferrule_backend.cpp)
target_link_libraries(ferrule_bench_backend
  PUBLIC ferrule_bench_harness ferrule::ferrule ${CMAKE_DL_LIBS})

add_executable(ferrule-bench backends/ferrule/main.cpp backends/ferrule/device.cpp
  backends/ferrule/recovery.cpp backends/ferrule/sync.cpp)
target_link_libraries(ferrule-bench PRIVATE ferrule_bench_backend)

if(FERRULE_BUILD_TESTS)  # They bring NVIDIA's nccl.h.
  add_executable(ferrule-bench-nccl backends/ferrule/nccl.cpp)
  target_link_libraries(ferrule-bench-nccl PRIVATE ferrule_bench_backend cuda_headers)
endif()

add_executable(ferrule-lab-switch lab/lab_switch.cpp)
target_include_directories(ferrule-lab-switch PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ferrule-lab-switch PRIVATE fmt::fmt)

if(FERRULE_BUILD_COMPARISON)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  find_package(Gloo REQUIRED)
  find_package(benchmark REQUIRED)

  add_executable(ferrule-bench-mpi backends/mpi.cpp)
  target_link_libraries(ferrule-bench-mpi PRIVATE ferrule_bench_harness MPI::MPI_CXX)

  add_executable(ferrule-bench-gloo backends/gloo.cpp)
  target_link_libraries(ferrule-bench-gloo PRIVATE ferrule_bench_harness gloo Threads::Threads)
  # Gloo's reductions are plain loops in its headers, as fast as their user's flags make them.
  target_compile_options(ferrule-bench-gloo PRIVATE -O3 -march=native)

  add_executable(ferrule-bench-raw backends/raw.cpp)
  target_link_libraries(ferrule-bench-raw PRIVATE ferrule_bench_harness Threads::Threads)

  add_executable(ferrule-bench-floor backends/floor.cpp)
  target_link_libraries(ferrule-bench-floor PRIVATE ferrule_bench_harness)
  target_compile_options(ferrule-bench-floor PRIVATE -O3 -march=native)

  add_executable(ferrule-bench-kernels kernels.cpp)
  target_include_directories(ferrule-bench-kernels PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(ferrule-bench-kernels PRIVATE ferrule::ferrule benchmark::benchmark)
endif()
