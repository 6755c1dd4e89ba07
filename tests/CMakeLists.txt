find_package(doctest REQUIRED)

add_library(test_main STATIC support/main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest fmt::fmt)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# agentgpu_test(NAME SOURCES ... LIBRARIES ... [LABELS ...]) builds one doctest program.
# The label `threaded` selects what also runs under ThreadSanitizer.
function(agentgpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE test_main ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 600)
endfunction()

foreach(folder oracle program scheduler daemon ctl)
  add_subdirectory(${folder})
endforeach()
