add_library(agentgpu_device STATIC cpu/cpu_backend.cpp cpu/shard_threads.cpp cuda/cuda_backend.cpp host/engine.cpp host/restorer.cpp cpu/strip.cpp)
# No vector is passed between functions of different targets.
set_source_files_properties(cpu/strip.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
target_link_libraries(agentgpu_device PUBLIC agentgpu_shm compiled_routes Threads::Threads)

# open_gpu() and the kernel, apart so that only what runs them carries them.
if(AGENTGPU_HAS_CUDA)
  add_library(agentgpu_gpu STATIC cuda/gpu.cpp)
  target_include_directories(agentgpu_gpu SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(agentgpu_gpu PRIVATE compiled_routes ${CMAKE_DL_LIBS})

  add_kernel(agentgpu_kernel)
  link_kernel(agentgpu_gpu agentgpu_kernel)
  # With AGENTGPU_WERROR, a spill or any other use of local memory fails the build.
  target_compile_options(agentgpu_kernel PRIVATE --threads=0 -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)

  if(AGENTGPU_QUICK)
    # Leaves kernel.ptx, for scripts/check_ptx.py.
    target_compile_options(agentgpu_kernel PRIVATE --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR})
  endif()
else()
  add_library(agentgpu_gpu STATIC cuda/no_gpu.cpp)
endif()
