# One program tests the journal's files and what core/ keeps in them.
target_sources(journal_test PRIVATE fixture_test.cpp)
target_link_libraries(journal_test PRIVATE agentgpu_channel agentgpu_core)
target_compile_definitions(journal_test PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_executable(journal_soak claim_workload.cpp host.cpp oracle_workload.cpp queue_workload.cpp soak.cpp)
target_link_libraries(journal_soak PRIVATE oracle_reader test_disk test_judge test_teams test_gpu agentgpu_core CLI11::CLI11)
if(AGENTGPU_SANITIZE)
  add_test(NAME journal_soak COMMAND journal_soak --seeds 24)
else()
  add_test(NAME journal_soak COMMAND journal_soak --seeds 200)
endif()
set_tests_properties(journal_soak PROPERTIES TIMEOUT 600)
start_early(journal_soak)
# It crashes as a compaction begins, and the next start frees a name.
add_test(NAME journal_soak_freed_name COMMAND journal_soak --first-seed 460 --seeds 1)

if(AGENTGPU_HAS_CUDA)
  # One seed in five has several shards.
  kernel_test(kernel_soak COMMAND journal_soak --seeds 20 ENVIRONMENT AGENTGPU_TEST_KERNEL=1)
  kernel_test(kernel_soak_shipped COMMAND journal_soak --seeds 20
    ENVIRONMENT AGENTGPU_TEST_KERNEL=1 AGENTGPU_EMULATOR_PTX=${PROJECT_BINARY_DIR}/emulated/sm_90.ptx)
  start_early(kernel_soak kernel_soak_shipped)
endif()
