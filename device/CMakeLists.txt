add_library(agentgpu_device STATIC cpu_backend.cpp cuda_backend.cpp engine.cpp)
target_link_libraries(agentgpu_device PUBLIC agentgpu_shm)

# open_gpu() and the kernel, apart so that only what runs them carries them.
if(AGENTGPU_HAS_CUDA)
  add_library(agentgpu_gpu STATIC gpu.cpp kernel.cu)
  target_include_directories(agentgpu_gpu SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(agentgpu_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  target_link_libraries(agentgpu_gpu PRIVATE ${CMAKE_DL_LIBS})

  add_library(kernel_ptx_object OBJECT EXCLUDE_FROM_ALL kernel.cu)
  set_target_properties(kernel_ptx_object PROPERTIES CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 75-virtual)
  add_custom_target(kernel_ptx
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_OBJECTS:kernel_ptx_object> ${CMAKE_CURRENT_BINARY_DIR}/kernel.ptx)
  add_dependencies(kernel_ptx kernel_ptx_object)
else()
  add_library(agentgpu_gpu STATIC no_gpu.cpp)
endif()
