add_library(test_disk STATIC simulated_disk.cpp)
target_link_libraries(test_disk PUBLIC agentgpu_journal)

agentgpu_test(journal_test SOURCES folder_test.cpp recovery_test.cpp LIBRARIES test_disk)

add_executable(journal_soak host.cpp oracle_workload.cpp queue_workload.cpp soak.cpp)
target_link_libraries(journal_soak PRIVATE test_disk test_judge test_teams agentgpu_core CLI11::CLI11)
if(AGENTGPU_SANITIZE)
  add_test(NAME journal_soak COMMAND journal_soak --seeds 30)
else()
  add_test(NAME journal_soak COMMAND journal_soak --seeds 300)
endif()
set_tests_properties(journal_soak PROPERTIES TIMEOUT 600)
