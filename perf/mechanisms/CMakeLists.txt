# Apart from the kernels, which the emulated program compiles its own way.
add_library(perf_mechanisms_host OBJECT main.cpp)
target_link_libraries(perf_mechanisms_host PUBLIC
  agentgpu_channel agentgpu_core agentgpu_output perf_process Threads::Threads)
add_executable(perf_mechanisms)
target_link_libraries(perf_mechanisms PRIVATE perf_mechanisms_host agentgpu_gpu)

if(AGENTGPU_HAS_CUDA)
  target_sources(perf_mechanisms PRIVATE kernels.cu)
  target_compile_definitions(perf_mechanisms_host PUBLIC AGENTGPU_HAS_CUDA)
  target_include_directories(perf_mechanisms_host SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # As the Ready Cohorts study builds its launches from the device, and NVIDIA its sample of conditional nodes.
  set_target_properties(perf_mechanisms PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
endif()
