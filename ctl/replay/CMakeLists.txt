add_library(agentgpu_replay STATIC player.cpp script.cpp)
target_link_libraries(agentgpu_replay PUBLIC agentgpu_harness PRIVATE agentgpu_output)
