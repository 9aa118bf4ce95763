ferrule_layer(master
  control/codec.cpp control/master_line.cpp control/message_stream.cpp control/messages.cpp
  core/blame.cpp core/coordinator.cpp core/diagnosis.cpp core/directory.cpp core/evidence.cpp
  core/group.cpp core/repair.cpp core/settlement.cpp core/topic.cpp
  ring/ring_solver.cpp ring/ring_survey.cpp
  relay_service.cpp server.cpp
  status/status.cpp
  topology/chart.cpp topology/atlas.cpp topology/zone_map.cpp)
target_link_libraries(ferrule_master PUBLIC fmt::fmt)
target_include_directories(ferrule_master SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})

include(command.cmake)
