ferrule_layer(collectives
  caller.cpp communicator.cpp detours.cpp digest.cpp executors.cpp internals.cpp lane.cpp
  link_checks.cpp link_target.cpp loan.cpp mailbox.cpp matcher.cpp node.cpp operation.cpp
  pending.cpp placement.cpp planner.cpp port.cpp request.cpp settings.cpp split.cpp
  executor/executor.cpp executor/plan.cpp executor/roll_back.cpp executor/staging.cpp
  executor/undo_log.cpp executor/wave.cpp
  protocol/ledger.cpp protocol/membership.cpp
  ring/optimize.cpp ring/probe.cpp ring/surveyor.cpp
  schedules/cost_model.cpp schedules/doubling.cpp schedules/routing.cpp schedules/scan.cpp
  schedules/schedule.cpp schedules/trees.cpp
  state/chunk_access.cpp state/election.cpp state/group_port.cpp state/replica.cpp state/sync.cpp
  state/tensors.cpp
  telemetry/flow_log.cpp telemetry/flow_sampler.cpp telemetry/load_meter.cpp telemetry/trace.cpp)
target_link_libraries(ferrule_collectives PUBLIC fmt::fmt PRIVATE PkgConfig::xxhash nlohmann_json::nlohmann_json)
