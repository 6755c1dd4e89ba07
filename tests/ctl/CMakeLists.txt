find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)

add_executable(open_by_hash open_by_hash.c)
target_link_libraries(open_by_hash PRIVATE agentgpu)

add_executable(payloads payloads.c)
target_link_libraries(payloads PRIVATE agentgpu)

add_library(stub_driver MODULE stub_driver.c)

foreach(topic budgets calibrate commands configuration demo doctor durable folder graph lines metrics monitor policy service
    sessions state)
  add_test(NAME ctl_${topic}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py)
  set_tests_properties(ctl_${topic} PROPERTIES
    ENVIRONMENT "AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};AGENTGPU_HAS_CUDA=${AGENTGPU_HAS_CUDA}" TIMEOUT 600)
endforeach()
start_early(ctl_durable ctl_metrics ctl_state)
# Without tmux or Prometheus, or for want of root.
set_tests_properties(ctl_metrics ctl_monitor PROPERTIES SKIP_REGULAR_EXPRESSION "OK \\(skipped=")

foreach(topic monitor sessions)
  with_shards(ctl_${topic} 3 "" Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py)
endforeach()
set_tests_properties(ctl_monitor_shards PROPERTIES SKIP_REGULAR_EXPRESSION "OK \\(skipped=")

foreach(folder plan replay trace)
  add_subdirectory(${folder})
endforeach()
