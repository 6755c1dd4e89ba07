add_library(agentgpu_core STATIC
  client.cpp version_collector.cpp registry.cpp runtime.cpp
  durable/change_recovery.cpp durable/committer.cpp durable/definitions.cpp durable/encoder.cpp durable/history.cpp
  durable/recovery.cpp durable/session_recovery.cpp durable/state_tools.cpp)
target_link_libraries(agentgpu_core PUBLIC agentgpu_device agentgpu_journal agentgpu_program PRIVATE fmt::fmt)

add_library(agentgpu_local STATIC local_service.cpp)
target_link_libraries(agentgpu_local PUBLIC agentgpu_channel agentgpu_core)
