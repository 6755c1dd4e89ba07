add_library(agentgpu_store STATIC
  damaged_database.cpp frame_handler.cpp housekeeping.cpp identity.cpp layout.cpp old_payloads.cpp old_runs.cpp
  page_file.cpp run_index.cpp run_query.cpp run_row.cpp run_table.cpp salvage.cpp schema.cpp scrubbing.cpp sqlite.cpp store.cpp verify.cpp)
target_link_libraries(agentgpu_store PUBLIC agentgpu_journal agentgpu_shm PRIVATE fmt::fmt sqlite3::sqlite3 xxhash::xxhash)
