add_library(agentgpu_calibrate STATIC step_search.cpp timing.cpp session_group.cpp)
target_link_libraries(agentgpu_calibrate PUBLIC agentgpu_harness PRIVATE agentgpu_output Boost::headers)
