# The virtual stage. The live one is part of agentgpuctl, beside which it finds the daemon.
add_library(agentgpu_stage STATIC harness.cpp)
target_link_libraries(agentgpu_stage PUBLIC agentgpu_static PRIVATE agentgpu_local)
