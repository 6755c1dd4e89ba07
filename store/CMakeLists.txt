add_library(agentgpu_store STATIC
  housekeeping.cpp identity.cpp verify.cpp layout.cpp old_payloads.cpp damaged_database.cpp salvage.cpp schema.cpp
  scrubbing.cpp frame_handler.cpp sqlite.cpp store.cpp)
target_link_libraries(agentgpu_store PUBLIC agentgpu_journal agentgpu_shm PRIVATE fmt::fmt sqlite3::sqlite3 xxhash::xxhash)
