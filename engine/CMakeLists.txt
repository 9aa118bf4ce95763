ferrule_layer(engine
  acceptor.cpp address.cpp approach.cpp bundle.cpp bundled_stream.cpp connection.cpp diagnostics.cpp
  dialer.cpp environment.cpp epoll_backend.cpp events.cpp fork.cpp
  frame.cpp gauge.cpp link.cpp link_hello.cpp memory.cpp
  path_meter.cpp reactor.cpp secret.cpp shared_stream.cpp slot_pool.cpp socket.cpp splice.cpp
  tcp_stream.cpp thread.cpp uring_backend.cpp)
target_link_libraries(ferrule_engine
  PUBLIC fmt::fmt PRIVATE OpenSSL::SSL PkgConfig::liburing PkgConfig::xxhash)
set_source_files_properties(memory.cpp PROPERTIES
  COMPILE_DEFINITIONS FERRULE_MIMALLOC_SONAME="$<TARGET_SONAME_FILE_NAME:mimalloc>")
# The kernel's header for TCP clashes with the C library's.
set_source_files_properties(gauge.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
