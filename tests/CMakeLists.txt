add_library(test_main STATIC support/main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest fmt::fmt)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# agentgpu_test(NAME SOURCES ... LIBRARIES ... [LABELS ...]) builds one doctest program.
# The labels `threaded` and `processes` select what also runs under ThreadSanitizer.
function(agentgpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE test_main ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 600)
endfunction()

# with_shards(NAME SHARDS LABEL COMMAND...) runs tests once more, as NAME_shards.
function(with_shards name shards label)
  add_test(NAME ${name}_shards COMMAND ${ARGN})
  set_tests_properties(${name}_shards PROPERTIES LABELS "${label}" TIMEOUT 600 FAIL_REGULAR_EXPRESSION "test cases: +0 "
    ENVIRONMENT "AGENTGPU_TEST_SHARDS=${shards};AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endfunction()

# start_early(TEST...) is for long tests, which would else end a run while a core idles.
function(start_early)
  set_tests_properties(${ARGN} PROPERTIES COST 100)
endfunction()

set(AGENTGPU_EMULATED_BIN ${PROJECT_BINARY_DIR}/emulated/bin)
set(AGENTGPU_EMULATED_ARCHITECTURES 75 90 120)

# kernel_test(NAME COMMAND ... [ENVIRONMENT ...]) adds a test that runs the kernel on the emulator.
function(kernel_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES LABELS kernel TIMEOUT 900 ENVIRONMENT "${arg_ENVIRONMENT}"
    FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

foreach(folder emulator support oracle program device journal core store cluster daemon ctl fuzz)
  add_subdirectory(${folder})
endforeach()

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
add_subdirectory(perf)

add_custom_target(threaded_tests)
add_dependencies(threaded_tests daemon_test scheduler_test)
if(AGENTGPU_HAS_CUDA)
  add_dependencies(threaded_tests cuda_host_test)
endif()
