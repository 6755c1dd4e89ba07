add_library(perf_process STATIC ${PROJECT_SOURCE_DIR}/ctl/harness/process.cpp)
target_link_libraries(perf_process PRIVATE fmt::fmt)

if(NOT AGENTGPU_HAS_CUDA)
  return()
endif()

# Apart from the kernels, which the emulated program compiles its own way.
add_library(gpu_probes_host OBJECT
  costs.cpp
  daemon.cpp
  gpu.cpp
  main.cpp
  parking.cpp
  records.cpp
  registration.cpp
  sharing.cpp)
target_include_directories(gpu_probes_host SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(gpu_probes_host PUBLIC
  agentgpu agentgpu_shm fmt::fmt nlohmann_json::nlohmann_json perf_process Threads::Threads)
add_executable(gpu_probes kernels.cu)
target_link_libraries(gpu_probes PRIVATE gpu_probes_host)
# Newer cards compile the PTX when a probe starts.
if(NOT AGENTGPU_QUICK)
  set_target_properties(gpu_probes PROPERTIES CUDA_ARCHITECTURES "75;80-real;90-real")
endif()
