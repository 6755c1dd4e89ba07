# The virtual harness. The live one is part of agentgpuctl, beside which it finds the daemon.
add_library(agentgpu_harness STATIC harness.cpp)
target_link_libraries(agentgpu_harness PUBLIC agentgpu_static PRIVATE agentgpu_local)
