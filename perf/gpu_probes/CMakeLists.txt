add_library(perf_process STATIC ${PROJECT_SOURCE_DIR}/ctl/harness/process.cpp)
target_link_libraries(perf_process PRIVATE fmt::fmt)

if(NOT AGENTGPU_HAS_CUDA)
  return()
endif()

add_executable(gpu_probes
  costs.cpp
  daemon.cpp
  gpu.cpp
  kernels.cu
  main.cpp
  parking.cpp
  records.cpp
  registration.cpp
  sharing.cpp)
target_include_directories(gpu_probes SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(gpu_probes PRIVATE
  agentgpu agentgpu_shm fmt::fmt nlohmann_json::nlohmann_json perf_process Threads::Threads)
# Newer cards compile the PTX when a probe starts.
if(NOT AGENTGPU_QUICK)
  set_target_properties(gpu_probes PROPERTIES CUDA_ARCHITECTURES "75;80-real;90-real")
endif()
