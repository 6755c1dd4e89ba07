# The stand-in for the CUDA runtime, and the programs that are linked with it in place of the real one. None is
# installed.

add_library(emulated_cudart STATIC
  runtime/calls.cpp runtime/context.cpp
  runtime/cuda_device.cpp runtime/cuda_graphs.cpp runtime/cuda_launch.cpp runtime/cuda_memory.cpp)
target_include_directories(emulated_cudart SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(emulated_cudart PUBLIC emulator PRIVATE backtrace Threads::Threads ${CMAKE_DL_LIBS})
# libbacktrace comes with GCC, and gives the files and lines of a faulty call.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=include/backtrace.h
  OUTPUT_VARIABLE backtrace_header OUTPUT_STRIP_TRAILING_WHITESPACE)
target_compile_definitions(emulated_cudart PRIVATE
  BOOST_STACKTRACE_USE_BACKTRACE "BOOST_STACKTRACE_BACKTRACE_INCLUDE_FILE=\"${backtrace_header}\"")

# Its kernels become PTX for an H100 that the emulator can find, with their source lines.
function(link_with_emulator target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 90-virtual CUDA_RUNTIME_LIBRARY None)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;--no-compress>")
  target_link_libraries(${target} PUBLIC emulated_cudart)
endfunction()

add_executable(cuda_runtime_test tests/runtime_kernels.cu tests/runtime_test.cpp)
target_link_libraries(cuda_runtime_test PRIVATE test_main)
link_with_emulator(cuda_runtime_test)
kernel_test(cuda_runtime_test COMMAND cuda_runtime_test)

# open_gpu() and the kernel, with its assertions in any build.
add_kernel(emulated_kernel)
target_compile_definitions(emulated_kernel PRIVATE AGENTGPU_ASSERTIONS)
link_with_emulator(emulated_kernel)
add_library(emulated_gpu STATIC ${PROJECT_SOURCE_DIR}/device/cuda/gpu.cpp)
set_target_properties(emulated_gpu PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # clang-tidy reads it once.
target_link_libraries(emulated_gpu PRIVATE compiled_routes)
link_kernel(emulated_gpu emulated_kernel)
link_with_emulator(emulated_gpu)

# emulated_program(NAME SOURCES ... LIBRARIES ...) builds emulated/bin/NAME, as the target emulated_NAME.
function(emulated_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(emulated_${name} ${arg_SOURCES})
  set_target_properties(emulated_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${AGENTGPU_EMULATED_BIN})
  target_link_libraries(emulated_${name} PRIVATE ${arg_LIBRARIES})
  link_with_emulator(emulated_${name})
endfunction()

emulated_program(agentgpud SOURCES ${PROJECT_SOURCE_DIR}/daemon/main.cpp LIBRARIES agentgpu_command emulated_gpu)
set_target_properties(emulated_agentgpud PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# The kernel as it is shipped, without assertions, for the oldest architecture, an H100 and the newest.
foreach(architecture IN LISTS AGENTGPU_EMULATED_ARCHITECTURES)
  set(target shipped_ptx_${architecture})
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/device/cuda/kernel.cu)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES ${architecture}-virtual CUDA_PTX_COMPILATION ON)
  target_compile_options(${target} PRIVATE -lineinfo)
  target_link_libraries(${target} PRIVATE compiled_routes)
  set(ptx ${PROJECT_BINARY_DIR}/emulated/sm_${architecture}.ptx)
  add_custom_command(OUTPUT ${ptx} DEPENDS ${target} $<TARGET_OBJECTS:${target}>
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_OBJECTS:${target}> ${ptx})
  list(APPEND shipped_ptx ${ptx})
endforeach()
add_custom_target(shipped_ptx ALL DEPENDS ${shipped_ptx})

if(NOT AGENTGPU_PERF)
  return()
endif()

set(perf ${PROJECT_SOURCE_DIR}/perf)
emulated_program(perf_kernel_cost
  SOURCES ${perf}/kernel_cost/counter.cpp ${perf}/kernel_cost/main.cpp ${perf}/kernel_cost/phases.cpp
  LIBRARIES agentgpu_static agentgpu_local agentgpu_output emulated_gpu)

# The GPU check's programs, with only their kernels compiled again. Unlike the daemon, they wait for kernels on purpose.
add_library(allow_waiting OBJECT runtime/allow_waiting.cpp)
target_link_libraries(allow_waiting PRIVATE emulated_cudart)
function(emulate_with_waiting name)
  get_target_property(folder ${name} SOURCE_DIR)
  get_target_property(libraries ${name} LINK_LIBRARIES)
  list(TRANSFORM libraries REPLACE "^agentgpu_gpu$" emulated_gpu)
  emulated_program(${name} SOURCES ${folder}/kernels.cu LIBRARIES allow_waiting ${libraries})
endfunction()
emulate_with_waiting(gpu_probes)
emulate_with_waiting(perf_mechanisms)
