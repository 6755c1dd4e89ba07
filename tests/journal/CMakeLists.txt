add_library(test_disk STATIC simulated_disk.cpp)
target_link_libraries(test_disk PUBLIC agentgpu_journal)

agentgpu_test(journal_test SOURCES fixture_test.cpp folder_test.cpp recovery_test.cpp
  LIBRARIES test_disk agentgpu_channel agentgpu_core)
target_compile_definitions(journal_test PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_executable(journal_soak host.cpp oracle_workload.cpp queue_workload.cpp soak.cpp)
target_link_libraries(journal_soak PRIVATE test_disk test_judge test_teams test_gpu agentgpu_core CLI11::CLI11)
if(AGENTGPU_SANITIZE)
  add_test(NAME journal_soak COMMAND journal_soak --seeds 24)
else()
  add_test(NAME journal_soak COMMAND journal_soak --seeds 200)
endif()
set_tests_properties(journal_soak PROPERTIES TIMEOUT 600)

if(AGENTGPU_HAS_CUDA)
  # Of these, seeds 2, 7 and 12 have several shards.
  kernel_test(kernel_soak COMMAND journal_soak --seeds 12 ENVIRONMENT AGENTGPU_TEST_KERNEL=1)
endif()
