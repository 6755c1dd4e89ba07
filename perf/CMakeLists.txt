# The drivers that compare.py runs.
add_executable(perf_floor floor_driver.cpp)
target_link_libraries(perf_floor PRIVATE agentgpu_shm fmt::fmt)

add_executable(perf_append append_driver.cpp)
target_link_libraries(perf_append PRIVATE agentgpu_shm fmt::fmt)

add_executable(perf_reread reread_driver.cpp)
target_link_libraries(perf_reread PRIVATE agentgpu_journal agentgpu_shm fmt::fmt)

add_executable(perf_agentgpud agentgpud_driver.cpp)
target_link_libraries(perf_agentgpud PRIVATE agentgpu agentgpu_program fmt::fmt)

add_executable(perf_handwritten handwritten/main.cpp)
target_link_libraries(perf_handwritten PRIVATE agentgpu_shm fmt::fmt xxhash::xxhash)

import_c_library(hiredis hiredis.h)
if(hiredis_FOUND)
  add_executable(perf_redis redis_driver.cpp)
  target_link_libraries(perf_redis PRIVATE agentgpu agentgpu_program fmt::fmt hiredis::hiredis)

  add_executable(perf_agreement agreement.cpp)
  target_link_libraries(perf_agreement PRIVATE agentgpu_local fmt::fmt hiredis::hiredis xxhash::xxhash)
else()
  message(STATUS "Building without the Redis benchmark and the check of the peers: hiredis is missing")
endif()

# Runs by itself; see docs/gpu/plan.md.
add_executable(perf_solver solver.cpp)
target_link_libraries(perf_solver PRIVATE agentgpu_plan)

add_subdirectory(gpu)
add_subdirectory(mechanisms)
