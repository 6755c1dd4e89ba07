add_library(test_teams STATIC backends.cpp fake_gpu.cpp)
target_link_libraries(test_teams PUBLIC agentgpu_local Threads::Threads)
