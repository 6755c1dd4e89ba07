agentgpu_test(plan_test SOURCES plan_test.cpp LIBRARIES agentgpu_plan)

add_test(NAME ctl_plan COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_plan.py)
set_tests_properties(ctl_plan PROPERTIES TIMEOUT 600
  ENVIRONMENT "AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/ctl")
