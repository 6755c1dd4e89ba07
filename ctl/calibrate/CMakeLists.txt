add_library(agentgpu_calibrate STATIC survey.cpp timing.cpp troupe.cpp)
target_link_libraries(agentgpu_calibrate PUBLIC agentgpu_stage PRIVATE agentgpu_output Boost::headers)
