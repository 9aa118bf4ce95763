# A program of its own, since it replaces `operator new`, which ThreadSanitizer does not allow.
add_executable(ferrule_exhaustion_tests exhaustion_test.cpp faults.cpp)
target_link_libraries(ferrule_exhaustion_tests PRIVATE ferrule_test_support)
foreach(call socket accept4 eventfd epoll_create1 memfd_create io_uring_queue_init bind listen
             connect ftruncate mmap send sendmsg recv recvmsg epoll_ctl)
  target_link_options(ferrule_exhaustion_tests PRIVATE LINKER:--wrap=${call})
endforeach()
gtest_discover_tests(ferrule_exhaustion_tests NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
