ferrule_layer(engine
  base/descriptor.cpp base/diagnostics.cpp base/environment.cpp base/fork.cpp base/memory.cpp
  base/page_pipe.cpp base/shared_memory.cpp base/slot_pool.cpp base/thread.cpp
  link/link.cpp link/link_hello.cpp link/relay.cpp link/relay_pipe.cpp link/route_racer.cpp
  loop/epoll_backend.cpp loop/events.cpp loop/reactor.cpp loop/uring_backend.cpp
  net/acceptor.cpp net/address.cpp net/connection.cpp net/dialer.cpp net/frame.cpp net/secret.cpp
  net/socket.cpp
  stream/bundle.cpp stream/bundle_protocol.cpp stream/bundled_stream.cpp stream/gauge.cpp
  stream/path_chooser.cpp stream/path_meter.cpp stream/peer_memory.cpp
  stream/retransmitter.cpp stream/shared_stream.cpp stream/speed_limit.cpp stream/tcp_stream.cpp)
target_link_libraries(ferrule_engine
  PUBLIC fmt::fmt PRIVATE OpenSSL::SSL PkgConfig::liburing PkgConfig::xxhash)
set_source_files_properties(base/memory.cpp PROPERTIES
  COMPILE_DEFINITIONS FERRULE_MIMALLOC_SONAME="$<TARGET_SONAME_FILE_NAME:mimalloc>")
# The kernel's header for TCP clashes with the C library's.
set_source_files_properties(stream/gauge.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
