# The drivers that bench.py runs.
add_executable(perf_floor drivers/floor.cpp)
target_link_libraries(perf_floor PRIVATE agentgpu_shm fmt::fmt)

add_executable(perf_append drivers/append.cpp)
target_link_libraries(perf_append PRIVATE agentgpu_shm fmt::fmt)

add_executable(perf_reread drivers/reread.cpp)
target_link_libraries(perf_reread PRIVATE agentgpu_journal agentgpu_shm fmt::fmt)

add_executable(perf_agentgpud drivers/agentgpud.cpp)
target_link_libraries(perf_agentgpud PRIVATE agentgpu agentgpu_program fmt::fmt)

add_executable(perf_handwritten peers/handwritten/main.cpp)
target_link_libraries(perf_handwritten PRIVATE agentgpu_shm fmt::fmt xxhash::xxhash)

import_c_library(hiredis hiredis.h)
if(hiredis_FOUND)
  add_executable(perf_redis drivers/redis.cpp)
  target_link_libraries(perf_redis PRIVATE agentgpu agentgpu_program fmt::fmt hiredis::hiredis)

  add_executable(perf_agreement drivers/agreement.cpp)
  target_link_libraries(perf_agreement PRIVATE agentgpu_local fmt::fmt hiredis::hiredis xxhash::xxhash)
else()
  message(STATUS "Building without the Redis benchmark and the check of the peers: hiredis is missing")
endif()

# Runs by itself; see docs/gpu/plan.md.
add_executable(perf_solver studies/solver.cpp)
target_link_libraries(perf_solver PRIVATE agentgpu_plan)

add_subdirectory(gpu_probes)
add_subdirectory(mechanisms)
