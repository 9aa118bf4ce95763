ferrule_layer(cuda copier.cpp driver.cpp lease.cpp passage.cpp pinned_arena.cpp runtime.cpp)
target_link_libraries(ferrule_cuda PUBLIC fmt::fmt)
