add_library(test_disk STATIC simulated_disk.cpp)
target_link_libraries(test_disk PUBLIC agentgpu_journal)

agentgpu_test(journal_test SOURCES folder_test.cpp reader_test.cpp LIBRARIES test_disk)
