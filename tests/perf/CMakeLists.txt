agentgpu_test(figures_test SOURCES figures_test.cpp LIBRARIES agentgpu_shm)

if(TARGET perf_mechanisms)
  add_test(NAME perf_mechanisms
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_mechanisms.py)
  set_tests_properties(perf_mechanisms PROPERTIES
    ENVIRONMENT AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} TIMEOUT 300)
endif()

if(TARGET perf_redis)
  foreach(topic bench workflows)
    add_test(NAME perf_${topic} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py)
    set_tests_properties(perf_${topic} PROPERTIES
      ENVIRONMENT AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} TIMEOUT 300)
  endforeach()
  # Its servers and clients are pinned, and spin.
  set_tests_properties(perf_bench PROPERTIES RUN_SERIAL ON)
endif()
