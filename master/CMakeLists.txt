ferrule_layer(master
  blame.cpp channel.cpp codec.cpp coordinator.cpp diagnosis.cpp evidence.cpp group.cpp
  master_line.cpp messages.cpp ring_solver.cpp ring_survey.cpp server.cpp settlement.cpp status.cpp)
target_link_libraries(ferrule_master PUBLIC fmt::fmt)
target_include_directories(ferrule_master SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})

include(command.cmake)
