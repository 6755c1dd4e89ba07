# Sets AGENTGPU_HAS_CUDA, and with it the compiler's flags.
set(AGENTGPU_HAS_CUDA OFF)
if(AGENTGPU_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT AGENTGPU_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Building without the CUDA engine")
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known_architectures)
if(NOT known_architectures MATCHES "compute_120")
  message(STATUS "Building without the CUDA engine: ${CMAKE_CUDA_COMPILER} is older than CUDA 12.8")
  return()
endif()

# Machine code runs on later minor versions of its generation; the PTX serves all other cards.
if(AGENTGPU_QUICK)
  set(CMAKE_CUDA_ARCHITECTURES 75)
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75 80-real 86-real 89-real 90-real 100-real 120-real)
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
# CMake learned these only in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
# Linked statically, the runtime lets the daemon start where there is no driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
set(AGENTGPU_HAS_CUDA ON)

# add_kernel(NAME) makes a library of the kernel alone, so that another build can link it: see link_kernel.
function(add_kernel name)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/device/cuda/kernel.cu)
  target_link_libraries(${name} PRIVATE compiled_routes)
  set_target_properties(${name} PROPERTIES ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/kernels)
endfunction()

# No sanitizer instruments what nvcc compiles, so the sanitized builds take the plain build's kernels.
function(link_kernel target name)
  if(AGENTGPU_KERNELS)
    add_library(other::${name} STATIC IMPORTED)
    set_target_properties(other::${name} PROPERTIES
      IMPORTED_LOCATION ${AGENTGPU_KERNELS}/lib${name}.a IMPORTED_LINK_INTERFACE_LANGUAGES CUDA)
    set(name other::${name})
  endif()
  target_link_libraries(${target} PRIVATE ${name})
endfunction()
