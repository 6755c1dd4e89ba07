# Loads and their bounds. The rest of the folder is part of agentgpuctl itself.
add_library(agentgpu_plan STATIC grouping.cpp corpus.cpp bounds.cpp workload.cpp)
target_link_libraries(agentgpu_plan
  PUBLIC agentgpu_output PRIVATE agentgpu_channel agentgpu_program agentgpu_source agentgpu_trace)
