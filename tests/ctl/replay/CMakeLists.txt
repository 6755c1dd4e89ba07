add_executable(replay_test replay_test.cpp)
target_link_libraries(replay_test PRIVATE test_main agentgpu_calibrate agentgpu_plan agentgpu_program agentgpu_replay)
add_test(NAME ctl_replay_checks COMMAND replay_test)
set_tests_properties(ctl_replay_checks PROPERTIES TIMEOUT 600)

add_test(NAME ctl_replay COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_replay.py)
set_tests_properties(ctl_replay PROPERTIES TIMEOUT 600 ENVIRONMENT
  "AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};AGENTGPU_HAS_CUDA=${AGENTGPU_HAS_CUDA};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/ctl")
