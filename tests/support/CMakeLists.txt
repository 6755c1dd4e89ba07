add_library(test_teams STATIC backends.cpp)
if(AGENTGPU_SANITIZE STREQUAL thread)
  target_compile_definitions(test_teams PUBLIC AGENTGPU_THREAD_SANITIZED)
else()
  # For the oracle's test. They follow the presets' routes, so the other tests can share this slow file.
  target_link_libraries(test_teams PRIVATE sample_routes)
endif()
target_link_libraries(test_teams PUBLIC agentgpu_local Threads::Threads)

# A program with test_teams links one of these after it. test_gpu is the emulated one if there is an nvcc.
add_library(test_real_gpu STATIC real_gpu.cpp)
target_link_libraries(test_real_gpu PUBLIC agentgpu_gpu)
if(AGENTGPU_HAS_CUDA)
  add_library(test_gpu STATIC emulated_gpu.cpp)
  target_link_libraries(test_gpu PUBLIC emulated_gpu)
else()
  add_library(test_gpu ALIAS test_real_gpu)
endif()
