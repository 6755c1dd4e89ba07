add_test(NAME ctl_trace COMMAND Python3::Interpreter -B -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(ctl_trace PROPERTIES TIMEOUT 600
  ENVIRONMENT "AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};AGENTGPU_SANITIZE=${AGENTGPU_SANITIZE};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/ctl")
start_early(ctl_trace)
