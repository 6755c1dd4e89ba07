add_library(agentgpu_trace STATIC csv.cpp rows.cpp)
target_link_libraries(agentgpu_trace PUBLIC agentgpu_output PRIVATE agentgpu_program csv::csv)
