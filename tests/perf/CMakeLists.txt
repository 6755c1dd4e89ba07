agentgpu_test(figures_test SOURCES figures_test.cpp LIBRARIES agentgpu_shm)

set(AGENTGPU_CHARTS_PYTHON "" CACHE FILEPATH "A Python with the matplotlib of scripts/requirements.txt")

# perf_test(TOPIC PYTHON) runs test_TOPIC.py.
function(perf_test topic python)
  add_test(NAME perf_${topic} COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py)
  set_tests_properties(perf_${topic} PROPERTIES TIMEOUT 300 ENVIRONMENT
    "AGENTGPU_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};PYTHONPYCACHEPREFIX=${CMAKE_CURRENT_BINARY_DIR}/pycache")
endfunction()

if(TARGET perf_mechanisms)
  perf_test(mechanisms Python3::Interpreter)
endif()

if(NOT TARGET perf_redis)
  return()
endif()

perf_test(workflows Python3::Interpreter)
# The servers and clients of the next two are pinned, and spin.
perf_test(bench Python3::Interpreter)
set_tests_properties(perf_bench PROPERTIES RUN_SERIAL ON)
if(AGENTGPU_CHARTS_PYTHON)
  perf_test(publish ${AGENTGPU_CHARTS_PYTHON})
  set_tests_properties(perf_publish PROPERTIES RUN_SERIAL ON)
else()
  message(STATUS "Building without the test of the benchmark's pages: AGENTGPU_CHARTS_PYTHON is not set")
endif()
